// The page of a subscription: why it stands where it does, its consumers, and what can be done to it.

import { redrive, seek, skip } from "./actions.js";
import { get, subscriptionPath, topicParts, topicStats } from "./api.js";
import { clients } from "./connections.js";
import { deadLetters } from "./dead-letters.js";
import { toolbar } from "./dialog.js";
import { card, el, link, table, tiles, update } from "./dom.js";
import { deleteSubscription, editSubscription, QUEUE_POLICY } from "./edit-subscription.js";
import { count, span, time } from "./format.js";
import { heading } from "./scope.js";
import { kindOf } from "./topic.js";

/** The statistics have a consumer once for each of its partitions. @param {any[]} consumers */
function flowTable(consumers) {
  /** @type {Map<string, any[]>} */
  const byName = new Map(consumers.map((one) => [one.consumerName, []]));
  for (const one of consumers) byName.get(one.consumerName)?.push(one);
  /** @param {string} field @returns {(row: [string, any[]]) => string} */
  const sum = (field) => (row) => count(row[1].reduce((total, one) => total + one[field], 0));
  return table(
    [
      ["Consumer", ([name]) => name || "(unnamed)"],
      ["Permits", sum("availablePermits"), "number"],
      ["Unacked", sum("unackedMessages"), "number"],
      ["Delivered", sum("msgOutCounter"), "number"],
    ],
    [...byName],
    "",
  );
}

/** @param {any[]} members */
const memberTable = (members) =>
  table(
    [
      ["Name", (one) => one.consumerName || "(unnamed)"],
      ["Address", (one) => one.address.replace(/^\//, "")],
      ["Joined", (one) => time(one.connectedSince), "brief"],
    ],
    members,
    "No member is assigned a partition of this topic.",
  );

/** @param {Record<string, unknown>} policy */
function policyTable(policy) {
  /** @param {[string, unknown]} setting */
  const shown = ([key, value]) =>
    key === "deadLetterTopic" && value !== "none"
      ? link(`${value}`, "topic", `${value}`)
      : (QUEUE_POLICY[key]?.kind.format(value) ?? `${value}`);
  return table(
    [
      ["Setting", ([key]) => QUEUE_POLICY[key]?.label ?? key],
      ["Value", shown],
    ],
    Object.entries(policy),
    "It has no filter and no queue policy.",
  );
}

/** @param {string} topic @param {string} name @returns {import("./dom.js").Part[]} */
export function subscriptionPage(topic, name) {
  const { tenant, namespace, local } = topicParts(topic);
  const [why, totals] = [el("p", { class: "why" }), el("div", { class: "tiles" })];
  const [members, flow, policy] = [el("div"), el("div"), el("div")];
  const consumers = clients(() => ({ topic, subscription: name }), "It has no consumers.");
  const letters = deadLetters(topic, name);
  const refreshAll = () => {
    letters.recount();
    return refresh();
  };
  const moves = toolbar(refreshAll, {
    "Seek…": (host) => seek(host, topic, name),
    "Skip…": (host) => skip(host, topic, name),
    "Redrive…": (host) => redrive(host, topic, name),
    "Delete…": (host) => deleteSubscription(host, topic, name),
  });
  const edit = toolbar(refreshAll, { "Edit policy…": (host) => editSubscription(host, topic, name) });
  const cards = {
    members: card("Members", members),
    consumers: card("Consumers", consumers.node),
    flow: card("Flow control", flow),
    policy: card("Filter and policy", policy, edit),
  };
  for (const one of Object.values(cards)) one.hidden = true;

  async function refresh() {
    const [{ sentence }, stats] = await Promise.all([
      get(`${subscriptionPath(topic, name)}/why`),
      topicStats(topic),
      consumers.refresh(),
    ]);
    if (!Object.hasOwn(stats.subscriptions, name)) return;
    const own = stats.subscriptions[name];
    const isGroup = own.type === "Kafka";
    const figures = tiles([
      ["Type", kindOf(own)],
      ["Backlog", count(own.msgBacklog)],
      ["Oldest unacked", span(own.backlogAgeMs)],
      ["Unacked", count(own.unackedMessages)],
      ["Delayed", count(own.msgDelayed)],
      ["Dead-lettered", await letters.show(own)],
    ]);
    update(totals, ...figures);
    update(why, new Text(sentence));
    if (isGroup) update(members, memberTable(own.consumers));
    else update(flow, flowTable(own.consumers));
    update(policy, policyTable(own.policy ?? {}));
    cards.members.hidden = !isGroup;
    cards.consumers.hidden = cards.policy.hidden = isGroup;
    cards.flow.hidden = isGroup || own.consumers.length === 0;
  }
  return [
    heading(tenant, namespace, link(local, "topic", topic), name),
    { node: card("Why it stands where it does", why, moves), refresh },
    { node: totals },
    ...[letters.node, ...Object.values(cards)].map((node) => ({ node })),
  ];
}
