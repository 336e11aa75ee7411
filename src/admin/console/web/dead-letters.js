// A subscription's dead letters: those that are stuck on their way, and those that wait for a redrive.

import { getIfAllowed, shortName, subscriptionPath } from "./api.js";
import { card, el, fault, link, quiet, table, update } from "./dom.js";
import { count, counted } from "./format.js";

/** Others may redrive dead letters, and retention may delete them, so a count does not last. */
const RECOUNT_MS = 30_000;
/** @type {Record<string, string>} */
const REASONS = {
  rejected: "A consumer rejected it",
  "delivery-limit": "It reached the delivery limit",
  expired: "It expired",
  overflow: "The subscription was full",
};

/** @typedef {{ topic: string | null, reasons: Record<string, number>, rest: string | null }} Tally */

/** Counting reads the dead-letter topic, so each step reads only a part of it. */
class Counter {
  /** The last complete count, or until then the count so far. Null if the role may not read the topic. @type {Tally | null} */
  shown = null;
  /** @type {Tally | null} */
  #partial = null;
  #dueMs = 0;
  #stored = 0;
  #path;

  /** @param {string} path */
  constructor(path) {
    this.#path = path;
  }

  restart() {
    [this.#partial, this.#dueMs] = [null, 0];
  }

  /** @param {number} stored How many dead letters the broker has stored since it started. */
  async step(stored) {
    const before = this.#partial;
    if (!before && stored === this.#stored && performance.now() < this.#dueMs) return;
    /** @type {Tally | null} */
    const tally = await getIfAllowed(this.#path, { rest: before?.rest });
    if (before !== this.#partial) return;
    if (!before) this.#stored = stored;
    if (tally && before)
      for (const [reason, number] of Object.entries(before.reasons))
        tally.reasons[reason] = (tally.reasons[reason] ?? 0) + number;
    this.#partial = tally?.rest ? tally : null;
    this.#dueMs = performance.now() + RECOUNT_MS;
    if (!tally?.rest || this.shown?.rest !== null) this.shown = tally;
  }
}

/** @param {Tally | null} tally */
const totalOf = (tally) => Object.values(tally?.reasons ?? {}).reduce((sum, number) => sum + number, 0);

/** @param {Tally | null} tally */
function describeStored(tally) {
  if (!tally)
    return [quiet("This role may not consume the dead-letter topic, so it cannot count what is there.")];
  if (!tally.topic) return [quiet("The dead-letter topic does not exist.")];
  const sentence = el(
    "p",
    {},
    link(shortName(tally.topic), "topic", tally.topic),
    ` has ${tally.rest ? "at least " : ""}${counted(totalOf(tally), "dead letter")} to redrive.`,
  );
  const reasons = table(
    [
      ["Why a message is there", ([reason]) => REASONS[reason] ?? "The reason is unknown"],
      ["Messages", ([, number]) => count(number), "number"],
    ],
    Object.entries(tally.reasons),
    "",
  );
  return [sentence, reasons];
}

/** The card stays hidden unless the subscription keeps dead letters. @param {string} topic @param {string} name */
export function deadLetters(topic, name) {
  const [body, counter] = [el("div"), new Counter(`${subscriptionPath(topic, name)}/deadLetters`)];
  const node = card("Dead letters", body);
  node.hidden = true;

  /** Returns how many wait in all, as text. @param {any} stats The subscription's statistics. */
  async function show({
    policy = {},
    msgDeadLettered = 0,
    msgDeadLettersPending: stuck = 0,
    deadLetterError,
  }) {
    const exchange = policy.deadLetterExchange;
    const hasTopic =
      exchange === undefined && (policy.deadLetterTopic ?? policy.deliveryLimit ?? "none") !== "none";
    if (hasTopic) await counter.step(msgDeadLettered);
    const why = deadLetterError ? `the last try has failed: ${deadLetterError}` : "that takes a moment";
    const nodes = [
      stuck > 0 &&
        el("p", {}, fault(`The broker has yet to move ${counted(stuck, "dead letter")}, and ${why}.`)),
      exchange !== undefined && quiet(`Dead letters are published to the exchange “${exchange}”.`),
      ...(hasTopic ? describeStored(counter.shown) : []),
    ].filter((one) => one !== false);
    update(body, ...nodes);
    node.hidden = nodes.length === 0;
    const isPartial = hasTopic && counter.shown?.rest !== null;
    return `${count(stuck + (hasTopic ? totalOf(counter.shown) : 0))}${isPartial ? " or more" : ""}`;
  }
  return { node, show, recount: () => counter.restart() };
}
