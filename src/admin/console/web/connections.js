// The clients of every protocol: all of them, or those of a topic or a subscription.

import { get, shortName } from "./api.js";
import { card, el, fault, labelled, link, select, table } from "./dom.js";
import { count, counted, time } from "./format.js";
import { paged } from "./pager.js";

/** @typedef {import("./dom.js").Part} Part */
/** @typedef {{ topic: string, subscription: string | null }} Consuming */
/** @typedef {{ broker: number | null, protocol: string, name: string | null, software: string | null, role: string | null, address: string, isSecure: boolean, connectedSinceMs: number, producing: string[], consuming: Consuming[] }} Client */
/** @typedef {import("./dom.js").Column<Client>} Column */

/** @type {Record<string, string>} */
const PROTOCOLS = { native: "Native", pulsar: "Pulsar", kafka: "Kafka", amqp: "AMQP" };
/** A client may use thousands of topics. */
const MAX_USES = 5;

/** @param {Client} client @param {boolean} namesTopics */
function activity({ producing, consuming }, namesTopics) {
  /** @param {string} word @param {string} topic */
  const named = (word, topic) => (namesTopics ? [word, link(shortName(topic), "topic", topic)] : []);
  const lines = [
    ...producing.slice(0, MAX_USES).map((topic) => ["Produces", ...named(" to ", topic)]),
    ...consuming
      .slice(0, MAX_USES)
      .map(({ topic, subscription }) =>
        subscription === null
          ? ["Reads", ...named(" ", topic)]
          : ["Consumes ", link(subscription, "subscription", topic, subscription), ...named(" of ", topic)],
      ),
  ];
  const more = producing.length + consuming.length - lines.length;
  if (more > 0) lines.push([`and ${count(more)} more`]);
  return lines.length > 0 ? el("div", {}, ...lines.map((line) => el("div", {}, ...line))) : "Idle";
}

/** @param {Client[]} clients @param {Record<string, string>} query @returns {Column[]} */
function columns(clients, query) {
  /** @type {(Column | false)[]} */
  const all = [
    ["Name", (one) => one.name ?? "(unnamed)"],
    ["Protocol", (one) => `${PROTOCOLS[one.protocol]}${one.isSecure ? " over TLS" : ""}`, "brief"],
    !query.subscription && ["Activity", (one) => activity(one, !query.topic)],
    ["Address", (one) => one.address],
    clients.some((one) => one.broker !== null) && ["Broker", (one) => `${one.broker}`, "number"],
    clients.some((one) => one.role !== null) && ["Role", (one) => one.role ?? "–"],
    ["Software", (one) => one.software ?? "–"],
    ["Since", (one) => time(one.connectedSinceMs), "brief"],
  ];
  return all.filter((column) => column !== false);
}

/**
 * @param {() => Record<string, string>} ask Returns the query.
 * @param {string} empty What is said in place of no clients.
 * @param {{ choices?: Parameters<typeof paged>[1], counted?: (page: any) => void }} [options]
 */
export function clients(ask, empty, options = {}) {
  return paged(async (bounds) => {
    const query = ask();
    const page = await get("connections", { ...query, ...bounds });
    options.counted?.(page);
    const nodes = [table(columns(page.connections, query), page.connections, empty)];
    for (const number of page.unreachableBrokers)
      nodes.push(el("p", {}, fault(`Broker ${number} does not answer, so its clients are missing.`)));
    return { total: page.total, nodes };
  }, options.choices);
}

/** @returns {Part[]} */
export function connectionsPage() {
  const placeholder = "A name, an address, a role or a topic";
  const search = el("input", { type: "search", placeholder, maxlength: 800 });
  const [protocol, summary] = [select({ "": "All", ...PROTOCOLS }), el("span", { class: "quiet" })];
  const list = clients(
    () => ({ search: search.value, protocol: protocol.value }),
    "There is no such client.",
    {
      choices: [search, protocol],
      counted: ({ total }) => summary.replaceChildren(counted(total, "client")),
    },
  );
  const controls = el(
    "div",
    { class: "controls" },
    labelled("Search", search, "wide"),
    labelled("Protocol", protocol),
    summary,
  );
  return [
    { node: el("h1", {}, link("All"), " / Connections") },
    { node: card("Clients", controls, list.node), refresh: list.refresh },
  ];
}
