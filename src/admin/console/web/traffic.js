// The totals and the live charts of the broker, a tenant, a namespace or a topic.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { el, quiet, tiles, update } from "./dom.js";
import { count, percent, short, size, span } from "./format.js";

/** Of what was counted between two histograms, in milliseconds. @param {number[]} before @param {number[]} now @param {number[]} boundsUs @param {number} share */
function quantile(before, now, boundsUs, share) {
  const counts = now.map((value, place) => Math.max(0, value - (before[place] ?? 0)));
  let left = share * counts.reduce((sum, value) => sum + value, 0);
  for (const [place, value] of counts.entries()) {
    const from = boundsUs[place - 1] ?? 0;
    if (value > 0 && left <= value)
      return (from + (((boundsUs[place] ?? from) - from) * left) / value) / 1000;
    left -= value;
  }
  return null;
}

/** Counters are always of now, where the role may see them. @param {any} before @param {any} now */
function ratesOf(before, now) {
  /** @type {(field: string) => number | null} */
  const rate = (field) => {
    if (!before?.counters || !now.counters) return now.hasRates ? now.total[`${field}PerS`] : null;
    const change = now.counters.traffic[field] - before.counters.traffic[field];
    return change < 0 ? null : (1000 * change) / Math.max(1, now.timeMs - before.timeMs);
  };
  return {
    messages: { in: rate("messagesIn"), out: rate("messagesOut") },
    bytes: { in: rate("bytesIn"), out: rate("bytesOut") },
  };
}

/** Says so if the broker has answered with an old count. @param {{ timeMs: number, measuredMs: number }} overview */
export function ageNote({ timeMs, measuredMs }) {
  if (timeMs - measuredMs <= 5000) return [];
  return [
    quiet(`Counted ${span(timeMs - measuredMs)} ago. With this many topics the broker counts less often.`),
  ];
}

function coreLoad() {
  const chart = new Chart("Load per core", percent, { least: 1 });
  /** @type {{ timeMs: number, busyUs: number[] } | undefined} */
  let before;
  const refresh = async () => {
    /** @type {{ busyUs: number }[]} */
    const cores = await get("broker-stats/cores");
    const [then, now] = [before, { timeMs: performance.now(), busyUs: cores.map((core) => core.busyUs) }];
    before = now;
    if (!then) return;
    const loads = now.busyUs.map(
      (busyUs, core) => (busyUs - (then.busyUs[core] ?? 0)) / 1000 / (now.timeMs - then.timeMs),
    );
    chart.add(
      now.timeMs,
      Object.fromEntries(loads.map((load, core) => [`core ${core}`, load < 0 ? null : Math.min(1, load)])),
    );
  };
  return { node: chart.node, refresh };
}

/** @param {any} total @param {boolean} isTopic @param {{ producers: number, consumers: number }} [clients] */
function totalTiles(total, isTopic, clients) {
  /** @type {[string, string][]} */
  const figures = [
    isTopic ? ["Partitions", count(total.partitions)] : ["Topics", count(total.topics)],
    ["Stored", size(total.storedBytes)],
    ["Backlog", count(total.backlog)],
    ["Oldest unacked", span(total.backlogAgeMs)],
    clients ? ["Producers", count(clients.producers)] : ["Subscriptions", count(total.subscriptions)],
    ["Consumers", count(clients?.consumers ?? total.distinctConsumers)],
  ];
  if (total.pendingDeadLetters > 0) figures.push(["Stuck dead letters", count(total.pendingDeadLetters)]);
  return tiles(figures);
}

/** @param {Record<string, string>} scope @param {boolean} [hasCores] */
export function traffic(scope, hasCores = false) {
  const messages = new Chart("Messages a second", short, { least: 10 });
  const bytes = new Chart("Bytes a second", size, { least: 1024, base: 1024 });
  const latency = new Chart("Time until durable", span, { least: 1 });
  const backlog = new Chart("Backlog", short, { least: 10 });
  const cores = hasCores ? coreLoad() : undefined;
  const [totals, age] = [el("div", { class: "tiles" }), el("div")];
  /** @type {any} */
  let before;
  /** @type {{ producers: number, consumers: number } | undefined} */
  let clients;
  const showTotals = () =>
    before && update(totals, ...totalTiles(before.total, Boolean(scope.topic), clients));
  /** @param {typeof clients} counts */
  const showClients = (counts) => {
    clients = counts;
    showTotals();
  };
  const refresh = async () => {
    const [now] = await Promise.all([
      get("overview", { ...scope, by: "namespace", count: 0 }),
      cores?.refresh(),
    ]);
    const { total, timeMs } = now;
    const rates = ratesOf(before, now);
    messages.add(timeMs, rates.messages);
    bytes.add(timeMs, rates.bytes);
    backlog.add(timeMs, { messages: total.backlog, unacked: total.unacked });
    latency.node.hidden = !now.counters;
    if (before?.counters && now.counters) {
      const [p50 = null, p99 = null] = [0.5, 0.99].map((share) =>
        quantile(
          before.counters.publishLatency.counts,
          now.counters.publishLatency.counts,
          now.boundsUs,
          share,
        ),
      );
      latency.add(timeMs, { p50, p99 });
    }
    before = now;
    update(age, ...ageNote(now));
    showTotals();
  };
  const charts = el(
    "div",
    { class: "charts" },
    messages.node,
    bytes.node,
    latency.node,
    cores?.node ?? backlog.node,
  );
  return { parts: [{ node: el("div", {}, totals, age), refresh }, { node: charts }], showClients };
}
