// Seek, skip and redrive, which move a subscription.

import { call, get, partitionCount, subscriptionPath } from "./api.js";
import { ask } from "./dialog.js";
import { el, labelled, select } from "./dom.js";
import { counted } from "./format.js";
import { positionField } from "./position.js";

/** @typedef {import("./dialog.js").Host} Host */

/** @param {string} verb @param {string} name */
const wording = (verb, name) => ({ verb, question: `${verb} on subscription “${name}”?` });

/** @param {Host} host @param {string} topic @param {string} name */
export function seek(host, topic, name) {
  const path = subscriptionPath(topic, name);
  const to = positionField("To", { earliest: "The earliest message", time: "A time", offset: "An offset" });
  const warning =
    "In every partition, all before that place counts as acked, and all from there on is delivered again.";
  ask({ ...host, ...wording("Seek", name), warning, fields: to.fields }, async () => {
    const { kind, timeMs, offset } = to.read();
    if (kind === "time") await call("POST", `${path}/resetcursor/${timeMs}?byAppendTime=true`);
    else await call("POST", `${path}/resetcursor`, { entryId: kind === "offset" ? offset : -1 });
    return "It has been moved.";
  });
}

/** Skips no more than the backlog that the dialog shows. @param {Host} host @param {string} topic @param {string} name */
export async function skip(host, topic, name) {
  const path = subscriptionPath(topic, name);
  const partitions = await partitionCount(topic);
  /** @type {{ partition: number, to: number, skipped: number }[]} */
  const shown = await get(`${path}/preview`);
  /** @param {typeof shown} parts */
  const backlogOf = (parts) => parts.reduce((sum, part) => sum + part.skipped, 0);
  const amount = el("input", { type: "number", min: 1, max: backlogOf(shown), placeholder: "all" });
  const choices = shown.map((part, place) => [
    place,
    `${part.partition} (${counted(part.skipped, "message")})`,
  ]);
  const partition = select([["", "All"], ...choices]);
  const fields = [labelled("How many", amount), shown.length > 1 && labelled("Partition", partition)];
  const warning = `Its backlog is ${counted(backlogOf(shown), "message")}. Those that are skipped are acked unread, the oldest first, and may then be deleted. Skipping all leaves the messages that arrive from now on.`;
  ask({ ...host, ...wording("Skip", name), warning, fields }, async () => {
    const parts = shown.filter((_, place) => ["", `${place}`].includes(partition.value));
    if (!amount.value || amount.valueAsNumber >= backlogOf(parts)) {
      await call("POST", `${path}/skip_to`, parts);
      return `Skipped ${counted(backlogOf(parts), "message")}.`;
    }
    if (parts.length > 1) throw new Error("To skip a number of messages, choose their partition.");
    const where = partitions > 0 ? `${topic}-partition-${parts[0]?.partition}` : topic;
    await call("POST", `${subscriptionPath(where, name)}/skip/${amount.valueAsNumber}`);
    return `Skipped ${counted(amount.valueAsNumber, "message")}.`;
  });
}

/** @param {Host} host @param {string} topic @param {string} name */
export function redrive(host, topic, name) {
  const amount = el("input", { type: "number", min: 1, max: Number.MAX_SAFE_INTEGER, placeholder: "all" });
  const progress = el("span", { class: "quiet" });
  const warning =
    "Its dead letters are sent back to this subscription alone, the oldest first. None is sent back twice.";
  const fields = [labelled("How many", amount), progress];
  ask({ ...host, ...wording("Redrive", name), warning, fields }, async () => {
    let [sent, rest] = [0, null];
    // Closing the dialog stops it after the call that is under way.
    do {
      const answer = await call("POST", `${subscriptionPath(topic, name)}/redrive`, {
        count: amount.value ? Math.max(0, amount.valueAsNumber - sent) : null,
        rest,
      });
      [sent, rest] = [sent + answer.redriven, answer.rest];
      progress.textContent = `${counted(sent, "dead letter")} so far`;
    } while (rest !== null && progress.isConnected);
    return `Sent back ${counted(sent, "dead letter")}.`;
  });
}
