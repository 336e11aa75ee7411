// The page of a topic.

import { partitionCount, shortName, topicParts, topicPath, topicStats } from "./api.js";
import { clients } from "./connections.js";
import { toolbar } from "./dialog.js";
import { card, el, fault, link, quiet, table, update } from "./dom.js";
import { createSubscription } from "./edit-subscription.js";
import { addPartitions, deleteTopic } from "./edit-topic.js";
import { count, counted, span } from "./format.js";
import { limits } from "./limits.js";
import { messages } from "./messages.js";
import { editPolicies } from "./policies.js";
import { heading } from "./scope.js";
import { send } from "./send.js";
import { traffic } from "./traffic.js";
import { transactions } from "./transactions.js";

/** @param {any} subscription */
export const kindOf = ({ type }) => (type === "None" ? "–" : type.toLowerCase().replace("_", "-"));

/** A consumer of several partitions has one name on all of them. @param {any} subscription */
const consumerCount = ({ type, consumers }) =>
  type === "Kafka"
    ? consumers.length
    : new Set(consumers.map((/** @type {any} */ one) => one.consumerName)).size;

/** @param {string} topic @param {[string, any][]} rows */
function subscriptionTable(topic, rows) {
  /** @param {[string, any]} row */
  const named = ([name, { msgDeadLettersPending: stuck, deadLetterError }]) =>
    el(
      "span",
      {},
      link(name, "subscription", topic, name),
      deadLetterError && fault(` (${counted(stuck, "stuck dead letter")})`),
    );
  return table(
    [
      ["Name", named],
      ["Type", ([, one]) => kindOf(one)],
      ["Consumers", ([, one]) => count(consumerCount(one)), "number"],
      ["Backlog", ([, one]) => count(one.msgBacklog), "number"],
      ["Oldest", ([, one]) => span(one.backlogAgeMs), "number"],
      ["Unacked", ([, one]) => count(one.unackedMessages), "number"],
      ["Delayed", ([, one]) => count(one.msgDelayed), "number"],
    ],
    rows.sort(([, a], [, b]) => b.msgBacklog - a.msgBacklog),
    "It has no subscriptions.",
  );
}

/** @param {string} topic @returns {import("./dom.js").Part[]} */
export function topicPage(topic) {
  const { tenant, namespace, local, domain } = topicParts(topic);
  const [subscriptions, browser] = [el("div"), domain === "persistent" ? messages(topic) : undefined];
  const figures = traffic({ topic });
  const connected = clients(() => ({ topic }), "No client has it open.", { counted: figures.showClients });
  const refresh = async () => {
    const stats = await topicStats(topic);
    update(
      subscriptions,
      subscriptionTable(topic, Object.entries(stats.subscriptions)),
      quiet(stats.whenMessagesGo),
    );
  };
  const showLatest = async () => browser?.showLatest();
  const tools = toolbar(refresh, {
    "Send a message…": async (host) =>
      send({ ...host, refresh: showLatest }, topic, await partitionCount(topic)),
    "Create a subscription…": (host) => createSubscription(host, topic),
    "Edit policies…": (host) => editPolicies(host, "topic", shortName(topic), topicPath(topic)),
    "Add partitions…": async (host) => addPartitions(host, topic, await partitionCount(topic)),
    "Delete…": async (host) => deleteTopic(host, topic, await partitionCount(topic)),
  });
  return [
    heading(tenant, namespace, local),
    { node: tools },
    ...figures.parts,
    { node: card("Subscriptions", subscriptions), refresh },
    { node: card("Clients", connected.node), refresh: connected.refresh },
    ...(browser ? [transactions(topic), browser] : []),
    limits(topicPath(topic)),
  ];
}
