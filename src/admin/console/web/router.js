// The page of a router: its bindings, and what happens to a message that matches none of them.

import { getIfAllowed, shortName, topicParts, topicPath } from "./api.js";
import { toolbar } from "./dialog.js";
import { card, el, fault, link, quiet, table, update } from "./dom.js";
import { counted } from "./format.js";
import { limits } from "./limits.js";
import { heading } from "./scope.js";
import { send } from "./send.js";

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

/** @param {any} router */
function describeUnroutable({ unroutable, alternateTopic, hasAlternateFault, msgUnroutable }) {
  const outcome =
    unroutable === "alternate"
      ? ["is sent to ", link(shortName(alternateTopic), "topic", alternateTopic), "."]
      : [
          unroutable === "drop"
            ? "is dropped, and its producer is not told."
            : "is refused, with an error to its producer.",
        ];
  const problem =
    " The alternate topic has been deleted, or the role that chose it may no longer write there.";
  return [
    el("p", {}, "A message that matches no binding ", ...outcome, hasAlternateFault && fault(problem)),
    quiet(`Since the broker started, that has happened to ${counted(msgUnroutable, "message")}.`),
  ];
}

/** @param {string} router @returns {import("./dom.js").Part[]} */
export function routerPage(router) {
  const { tenant, namespace, local } = topicParts(router);
  const [bindings, unroutable] = [el("div"), el("div")];
  const unroutableCard = card("Unroutable messages", unroutable);
  unroutableCard.hidden = true;
  const refresh = async () => {
    const found = await getIfAllowed(topicPath(router).replace("persistent", "routers"));
    unroutableCard.hidden = !found;
    if (!found) return update(bindings, quiet("Only an admin of the tenant sees a router's bindings."));
    update(unroutable, ...describeUnroutable(found));
    update(
      bindings,
      el(
        "p",
        {},
        `This ${found.type} router has routed ${counted(found.msgRouted, "message")} since the broker started.`,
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
    { node: toolbar(refresh, { "Send a message…": (host) => send(host, router, 0) }) },
    { node: card("Bindings", bindings), refresh },
    { node: unroutableCard },
    limits(topicPath(router)),
  ];
}
