// A cluster's brokers, leaders and replicas, as the broker that serves the console sees them.

import { ApiError, get } from "./api.js";
import { card, el, fault, link, problem, table, update } from "./dom.js";
import { count, counted } from "./format.js";

/** @typedef {import("./dom.js").Part} Part */
/** @typedef {{ number: number, state: string, addresses: Record<string, string>, shards: number[], cores?: number, version?: string, rack?: string | null, replicas?: number[] }} Broker */
/** @typedef {{ broker: number, state: string, lagEntries: number }} Replica */
/** @typedef {{ shard: number | "catalog", leader: number | null, term: number, replicas: Replica[] }} Group */
/** @typedef {{ mode: string, shards: number, unserved: number[], brokers: Broker[], etcdAlarm?: string | null, replicas?: number, underReplicated?: number[], groups?: Group[] }} Status */
/** @template T @typedef {import("./dom.js").Column<T>} Column */

const FAULTS = ["down", "not ready", "damaged", "full"];

/** @param {{ state: string }} subject */
const stateOf = ({ state }) => (FAULTS.includes(state) ? fault(state) : state);

/** @param {number[]} numbers */
const listed = (numbers) => numbers.toSorted((a, b) => a - b).join(", ") || "none";

/** @param {Status} status */
function health({ mode, shards, unserved, etcdAlarm, replicas, underReplicated = [], groups = [] }) {
  const rebuilding = groups.flatMap((group) => group.replicas).filter((one) => one.state === "rebuilding");
  const faults = [
    etcdAlarm && `etcd has the alarm ${etcdAlarm}, so no message can be stored.`,
    unserved.length > 0 && `No broker serves ${counted(unserved.length, "shard")}.`,
    groups.some((group) => group.shard === "catalog" && group.leader === null) &&
      "The catalog has no leader.",
    underReplicated.length > 0 &&
      `Fewer than ${replicas} replicas are in sync for ${counted(underReplicated.length, "shard")}.`,
  ].filter(Boolean);
  const served = replicas ? `, with ${counted(replicas, "replica")} in sync` : "";
  return el(
    "p",
    {},
    `This ${mode} cluster has ${counted(shards, "shard")}. `,
    faults.length > 0 ? fault(faults.join(" ")) : `Every shard is served${served}.`,
    rebuilding.length > 0 && ` The cluster is rebuilding ${counted(rebuilding.length, "replica")}.`,
  );
}

/** @param {Status} status */
function brokers({ mode, brokers }) {
  /** @type {Column<Broker>[]} */
  const ofReplicated = [
    ["Rack", (one) => one.rack ?? "–"],
    ["Replicas", (one) => count(one.replicas?.length ?? 0), "number"],
  ];
  return table(
    [
      ["Broker", (one) => `${one.number}`],
      ["Address", ({ addresses }) => addresses.http ?? addresses.https ?? addresses.peer],
      ["State", stateOf, "brief"],
      ["Cores", (one) => `${one.cores ?? "–"}`, "number"],
      ["Version", (one) => one.version ?? "–", "brief"],
      ...(mode === "replicated" ? ofReplicated : []),
      [mode === "replicated" ? "Leads shards" : "Owns shards", (one) => listed(one.shards)],
    ],
    brokers,
    "No broker has joined.",
  );
}

/** @param {Group} group */
const leaderOf = ({ leader }) => (leader === null ? fault("none") : `${leader}`);

/** @param {Group[]} groups */
function replicasBehind(groups) {
  const all = groups.flatMap((group) => group.replicas.map((replica) => ({ group, ...replica })));
  return table(
    [
      ["Shard", (row) => `${row.group.shard}`],
      ["Leader", (row) => leaderOf(row.group)],
      ["Replica on broker", (row) => `${row.broker}`],
      ["State", stateOf],
      ["Entries behind", (row) => count(row.lagEntries), "number"],
    ],
    all.filter((row) => row.state !== "in-sync"),
    "Every replica is in sync.",
  );
}

/** @param {Group[]} groups */
function leaders(groups) {
  /** @param {Replica[]} replicas */
  const holders = (replicas) => listed(replicas.map((one) => one.broker));
  return table(
    [
      ["Shard", (group) => `${group.shard}`],
      ["Leader", leaderOf],
      ["Replicas on brokers", (group) => holders(group.replicas)],
      ["In sync on brokers", (group) => holders(group.replicas.filter((one) => one.state === "in-sync"))],
      ["Term", (group) => count(group.term), "number"],
    ],
    groups,
    "There are no shards yet.",
  );
}

/** The card on the first page. It stays hidden on a single broker, which is asked only once. @returns {Part} */
export function clusterSummary() {
  const body = el("div");
  const node = card("Cluster", body);
  let isAlone = false;
  node.hidden = true;
  const refresh = async () => {
    if (isAlone) return;
    try {
      /** @type {Status} */
      const status = await get("cluster");
      const more = status.groups ? [el("p", {}, link("See the shards and their replicas", "cluster"))] : [];
      update(body, health(status), brokers(status), ...more);
    } catch (error) {
      // A stateless broker that has lost etcd answers 503, and still has the rest of the page to show.
      if (!(error instanceof ApiError && [404, 503].includes(error.status))) throw error;
      isAlone = error.status === 404;
      if (!isAlone) update(body, problem(error));
    }
    node.hidden = isAlone;
  };
  return { node, refresh };
}

/** @returns {Part[]} */
export function clusterPage() {
  const [summary, behind, shards] = [el("div"), el("div"), el("div")];
  const node = card("Brokers", summary);
  const ofReplicated = [card("Replicas that are not in sync", behind), card("Shards", shards)];
  for (const one of [node, ...ofReplicated]) one.hidden = true;
  const refresh = async () => {
    /** @type {Status} */
    const status = await get("cluster");
    node.hidden = false;
    for (const one of ofReplicated) one.hidden = !status.groups;
    update(summary, health(status), brokers(status));
    update(behind, replicasBehind(status.groups ?? []));
    update(shards, leaders(status.groups ?? []));
  };
  return [
    { node: el("h1", {}, link("All"), " / Cluster") },
    { node, refresh },
    ...ofReplicated.map((one) => ({ node: one })),
  ];
}
