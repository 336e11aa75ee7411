// The pages of a topic and of a router.

import { getIfAllowed, topicParts, topicPath, topicStats } from "./api.js";
import { card, el, link, quiet, table, update } from "./dom.js";
import { count, span, time } from "./format.js";
import { limits } from "./limits.js";
import { messages } from "./messages.js";
import { heading } from "./scope.js";
import { traffic } from "./traffic.js";
import { transactions } from "./transactions.js";

/** @typedef {import("./dom.js").Part} Part */

/** @param {any} subscription */
export const kindOf = ({ type }) => (type === "None" ? "–" : type.toLowerCase().replace("_", "-"));

/** @param {string} topic @returns {Part[]} */
export function topicPage(topic) {
  const { tenant, namespace, local, domain } = topicParts(topic);
  const [subscriptions, producers] = [el("div"), el("div")];
  const refresh = async () => {
    const stats = await topicStats(topic);
    /** @type {[string, any][]} */
    const rows = Object.entries(stats.subscriptions);
    update(
      subscriptions,
      table(
        [
          ["Name", ([name]) => link(name, "subscription", topic, name)],
          ["Type", ([, one]) => kindOf(one)],
          ["Consumers", ([, one]) => count(one.consumers.length), "number"],
          ["Backlog", ([, one]) => count(one.msgBacklog), "number"],
          ["Oldest", ([, one]) => span(one.backlogAgeMs), "number"],
          ["Unacked", ([, one]) => count(one.unackedMessages), "number"],
          ["Delayed", ([, one]) => count(one.msgDelayed), "number"],
        ],
        rows.sort(([, a], [, b]) => b.msgBacklog - a.msgBacklog),
        "It has no subscriptions.",
      ),
      quiet(stats.whenMessagesGo),
    );
    update(
      producers,
      table(
        [
          ["Name", (one) => one.producerName || "(native)"],
          ["Address", (one) => one.address],
          ["Client", (one) => one.clientVersion],
          ["Since", (one) => one.connectedSince && time(one.connectedSince), "brief"],
        ],
        /** @type {any[]} */ (stats.publishers),
        "No producer has it open.",
      ),
    );
  };
  return [
    heading(tenant, namespace, local),
    ...traffic({ topic }),
    { node: card("Subscriptions", subscriptions), refresh },
    ...(domain === "persistent" ? [transactions(topic), messages(topic)] : []),
    { node: card("Producers", producers) },
    limits(topicPath(topic)),
  ];
}

/** @param {string} router @returns {Part[]} */
export function routerPage(router) {
  const { tenant, namespace, local } = topicParts(router);
  const body = el("div");
  const refresh = async () => {
    const found = await getIfAllowed(topicPath(router).replace("persistent", "routers"));
    if (!found) return update(body, quiet("Only an admin of the tenant sees a router's bindings."));
    update(
      body,
      el(
        "p",
        {},
        `This ${found.type} router has routed ${count(found.msgRouted)} messages, and found no binding for ${count(found.msgUnroutable)}.`,
      ),
      table(
        [
          ["Topic", (one) => link(one.topic, "topic", one.topic)],
          ["Takes", (one) => describeRule(found.type, one)],
          ["Fault", (one) => one.fault],
        ],
        /** @type {any[]} */ (found.bindings),
        "It has no bindings.",
      ),
    );
  };
  return [
    heading(tenant, namespace, local),
    { node: card("Bindings", body), refresh },
    limits(topicPath(router)),
  ];
}

/**
 * What a binding matches. An AMQP client gives every binding a key, even one that its router does not read.
 * @param {string} type
 * @param {any} binding
 * @returns {string}
 */
function describeRule(type, binding) {
  if (type !== "headers") return type === "fanout" ? "everything" : binding.key;
  const present = /** @type {string[]} */ (binding.present ?? []).map((name) => [name, null]);
  const headers = { ...binding.headers, ...Object.fromEntries(present) };
  return `${binding.matchAny ? "any" : "all"} of ${JSON.stringify(headers)}`;
}
