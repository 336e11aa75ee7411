// Seek, skip and redrive. Each says what it will do, and does nothing until that is confirmed.

import { call, subscriptionPath } from "./api.js";
import { button, el, form, problem, quiet, select, update } from "./dom.js";
import { counted } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/** A choice of where to start, with the field that it needs. @param {Record<string, string>} choices */
export function positionField(choices) {
  const kind = select(choices);
  const time = el("input", { type: "datetime-local", step: 1, required: true, "aria-label": "Time" });
  const offset = el("input", {
    type: "number",
    min: 0,
    max: Number.MAX_SAFE_INTEGER,
    required: true,
    "aria-label": "Offset",
  });
  const show = () => {
    time.hidden = time.disabled = kind.value !== "time";
    offset.hidden = offset.disabled = kind.value !== "offset";
  };
  kind.addEventListener("change", show);
  show();
  const read = () => ({
    kind: kind.value,
    timeMs: Math.max(0, new Date(time.value).getTime()),
    offset: offset.valueAsNumber,
  });
  return { kind, fields: [time, offset], read };
}

/**
 * Shows a dialog after `outcome`, and once it is confirmed calls `act`, whose text goes into `outcome`.
 * @param {{ verb: string, question: string, warning: string, fields: Child[], outcome: HTMLElement, refresh: () => Promise<void> }} parts
 * @param {() => Promise<string>} act
 */
export function ask({ verb, question, warning, fields, outcome, refresh }, act) {
  const [go, fault] = [el("button", { class: "main", type: "submit" }, verb), el("div")];
  const submit = async () => {
    go.disabled = true;
    try {
      update(outcome, quiet(await act()));
      dialog.close();
      await refresh();
    } catch (error) {
      update(fault, problem(error));
      go.disabled = false;
    }
  };
  const dialog = el(
    "dialog",
    { "aria-label": verb },
    form(
      submit,
      el("h2", {}, question),
      el("p", {}, warning),
      el("div", { class: "controls" }, ...fields),
      fault,
      el(
        "div",
        { class: "controls" },
        go,
        button("Cancel", () => dialog.close(), { autofocus: true }),
      ),
    ),
  );
  dialog.addEventListener("close", () => dialog.remove());
  outcome.after(dialog);
  dialog.showModal();
}

/** @param {string} topic @param {string} name @param {() => Promise<void>} refresh */
export function actions(topic, name, refresh) {
  const path = subscriptionPath(topic, name);
  const outcome = el("div", { role: "status" });
  let [backlog, partitions] = [0, 0];

  /** @param {string} verb @param {string} warning @param {Child[]} fields @param {() => Promise<string>} act */
  const confirm = (verb, warning, fields, act) =>
    ask({ verb, question: `${verb} on subscription “${name}”?`, warning, fields, outcome, refresh }, act);

  function seek() {
    const to = positionField({ earliest: "The earliest message", time: "A time", offset: "An offset" });
    confirm(
      "Seek",
      "In every partition, all before that place counts as acked, and all from there on is delivered again.",
      [el("label", {}, "To", to.kind), ...to.fields],
      async () => {
        const { kind, timeMs, offset } = to.read();
        if (kind === "time") await call("POST", `${path}/resetcursor/${timeMs}?byAppendTime=true`);
        else await call("POST", `${path}/resetcursor`, { entryId: kind === "offset" ? offset : -1 });
        return "It has been moved.";
      },
    );
  }

  function skip() {
    const amount = el("input", { type: "number", min: 1, max: Number.MAX_SAFE_INTEGER, placeholder: "all" });
    const partition = el("input", { type: "number", min: 0, max: partitions - 1, placeholder: "all" });
    const fields = [
      el("label", {}, "How many", amount),
      partitions > 0 && el("label", {}, "Partition", partition),
    ];
    confirm(
      "Skip",
      `Its backlog is ${counted(backlog, "message")}. Those that are skipped are acked unread, the oldest first, and may then be deleted.`,
      fields,
      async () => {
        if (amount.value && partitions > 0 && !partition.value)
          throw new Error("To skip a number of messages, name their partition.");
        const where = partition.value
          ? subscriptionPath(`${topic}-partition-${partition.valueAsNumber}`, name)
          : path;
        await call("POST", amount.value ? `${where}/skip/${amount.valueAsNumber}` : `${where}/skip_all`);
        return "They have been skipped.";
      },
    );
  }

  function redrive() {
    const amount = el("input", { type: "number", min: 1, max: Number.MAX_SAFE_INTEGER, placeholder: "all" });
    const progress = el("span", { class: "quiet" });
    confirm(
      "Redrive",
      "Its dead letters are sent back to this subscription alone, the oldest first. None is sent back twice.",
      [el("label", {}, "How many", amount), progress],
      async () => {
        let [sent, rest] = [0, null];
        // Closing the dialog stops it after the call that is under way.
        do {
          const answer = await call("POST", `${path}/redrive`, {
            count: amount.value ? Math.max(0, amount.valueAsNumber - sent) : null,
            rest,
          });
          [sent, rest] = [sent + answer.redriven, answer.rest];
          progress.textContent = `${counted(sent, "dead letter")} so far`;
        } while (rest !== null && progress.isConnected);
        return `Sent back ${counted(sent, "dead letter")}.`;
      },
    );
  }

  const sendBack = button("Redrive…", redrive, { disabled: true });
  /** @param {any} subscription @param {number} partitionCount */
  const describe = (subscription, partitionCount) => {
    [backlog, partitions] = [subscription.msgBacklog, partitionCount];
    const letters = subscription.policy?.deadLetterTopic ?? subscription.policy?.deliveryLimit;
    sendBack.disabled = !letters || letters === "none";
    sendBack.title = sendBack.disabled ? "It has no dead-letter topic." : "";
  };
  return {
    node: el(
      "div",
      {},
      el("div", { class: "controls" }, button("Seek…", seek), button("Skip…", skip), sendBack),
      outcome,
    ),
    describe,
  };
}
