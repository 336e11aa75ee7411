// Tenants, namespaces, topics or subscriptions, with their figures.

import { get, shortName } from "./api.js";
import { card, el, fault, labelled, link, select, table } from "./dom.js";
import { count, short, size, span, usage } from "./format.js";
import { paged } from "./pager.js";
import { ageNote } from "./traffic.js";

/** @typedef {"tenant" | "namespace" | "topic" | "subscription"} Kind */
/** @typedef {import("./dom.js").Column<any>} Column */

const BY_BACKLOG = {
  backlog: "Backlog",
  age: "Oldest unacked",
  quota: "Backlog quota",
  "dead-letters": "Stuck dead letters",
};
const NONE = {
  tenant: "This role may see no tenant. An admin can grant it a namespace or a topic.",
  namespace: "There are no namespaces here. Create one with: geminga namespaces create TENANT/NAME",
  topic: "There are no topics here yet. One is made on first use: echo hello | geminga produce demo",
  subscription: "There are no subscriptions or Kafka groups here.",
};

/** @param {Kind} by @param {{ hasRates: boolean, total: any }} page @returns {Column[]} */
function columns(by, { hasRates, total }) {
  /** @param {number} value */
  const rate = (value) => (hasRates ? short(value) : "–");
  /** @param {any} row */
  const named = (row) => link(shortName(row.name), row.isRouter ? "router" : by, row.name);
  /** @param {any} row */
  const stuck = (row) => (row.pendingDeadLetters > 0 ? fault(count(row.pendingDeadLetters)) : "0");
  /** @type {Column[]} */
  const backlog = [
    ["Consumers", (row) => count(row.distinctConsumers), "number"],
    ["Backlog", (row) => count(row.backlog), "number"],
    ["Oldest", (row) => span(row.backlogAgeMs), "number"],
    ["Backlog quota", (row) => (row.backlogQuotaUsed ? usage(row.backlogQuotaUsed) : "–"), "number"],
  ];
  if (total.pendingDeadLetters > 0) backlog.push(["Stuck dead letters", stuck, "number"]);
  if (by === "subscription")
    return [
      ["Name", (row) => link(row.subscription, by, row.topic, row.subscription)],
      ["Topic", (row) => link(shortName(row.topic), "topic", row.topic)],
      ...backlog,
      ["Unacked", (row) => count(row.unacked), "number"],
    ];
  return [
    ["Name", (row) => el("span", {}, named(row), row.isRouter && " (router)")],
    by === "topic"
      ? ["Partitions", (row) => count(row.partitions), "number"]
      : ["Topics", (row) => count(row.topics), "number"],
    ["In/s", (row) => rate(row.messagesInPerS), "number"],
    ["Out/s", (row) => rate(row.messagesOutPerS), "number"],
    ...backlog,
    ["Stored", (row) => size(row.storedBytes), "number"],
  ];
}

/** @param {Kind} by @param {string} title @param {Record<string, string>} scope @param {Node} [tools] @returns {import("./dom.js").Part} */
export function listing(by, title, scope, tools) {
  const search = el("input", { type: "search", placeholder: "Part of a name", maxlength: 800 });
  const order = select(
    by === "subscription"
      ? { ...BY_BACKLOG, name: "Topic" }
      : { busiest: "Busiest", name: "Name", ...BY_BACKLOG, stored: "Stored" },
  );
  const controls = el(
    "div",
    { class: "controls", hidden: by === "tenant" || by === "namespace" },
    labelled("Search", search, "wide"),
    labelled("Order", order),
  );
  const list = paged(
    async (bounds) => {
      const page = await get("overview", {
        ...scope,
        ...bounds,
        by,
        search: search.value,
        sort: order.value,
      });
      const nodes = [
        table(columns(by, page), page.rows, search.value ? "No name has that in it." : NONE[by]),
      ];
      return { total: page.matched, nodes: [...nodes, ...ageNote(page)] };
    },
    [search, order],
  );
  const refresh = async () => {
    await list.refresh();
    controls.hidden &&= !list.hasPages();
  };
  return { node: card(title, tools, controls, list.node), refresh };
}
