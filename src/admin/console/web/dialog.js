// Dialogs. One that changes something says what it will do, and does nothing until that is confirmed.

import { button, el, form, problem, quiet, setEnabled, update } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/** Where the result of an action is reported, and how the page is then brought up to date. @typedef {{ outcome: HTMLElement, refresh: () => Promise<void> }} Host */

/** Shows a dialog that leaves with its page. @param {string} label @param {HTMLElement} neighbour @param {Child[]} children */
export function open(label, neighbour, ...children) {
  const dialog = el("dialog", { "aria-label": label }, ...children);
  dialog.addEventListener("close", () => dialog.remove());
  neighbour.after(dialog);
  if (dialog.isConnected) dialog.showModal();
  return dialog;
}

/**
 * Calls `act` once the dialog is confirmed. Its text goes into `outcome`, and null keeps the dialog open.
 * The focus starts on Cancel, unless a field has `autofocus`.
 * @param {Host & { verb: string, question: string, warning: string, fields: Child[] }} parts
 * @param {() => Promise<string | null>} act
 */
export function ask({ verb, question, warning, fields, outcome, refresh }, act) {
  const [go, fault] = [el("button", { class: "main", type: "submit" }, verb), el("div")];
  const submit = async () => {
    if (go.ariaDisabled === "true") return;
    setEnabled(go, false);
    update(fault);
    try {
      const result = await act();
      if (result === null) return;
      update(outcome, quiet(result));
      dialog.close();
      await refresh();
    } catch (error) {
      update(fault, problem(error));
    } finally {
      setEnabled(go, true);
    }
  };
  const cancel = button("Cancel", () => dialog.close(), { autofocus: true });
  const dialog = open(
    verb,
    outcome,
    form(
      submit,
      el("h2", {}, question),
      el("p", {}, warning),
      el("div", { class: "fields" }, ...fields),
      fault,
      el("div", { class: "controls" }, go, cancel),
    ),
  );
}

/**
 * A row of buttons, and the place where they report.
 * @param {() => Promise<void>} refresh
 * @param {Record<string, (host: Host) => unknown>} actions By label. An action may first load what its dialog shows.
 */
export function toolbar(refresh, actions) {
  const outcome = el("div", { role: "status" });
  let isLoading = false;
  /** @param {(host: Host) => unknown} action */
  const run = async (action) => {
    if (isLoading) return;
    isLoading = true;
    update(outcome);
    try {
      await action({ outcome, refresh });
    } catch (error) {
      update(outcome, problem(error));
    }
    isLoading = false;
  };
  const buttons = Object.entries(actions).map(([label, action]) => button(label, () => run(action)));
  return el("div", {}, el("div", { class: "controls" }, ...buttons), outcome);
}
