// Form fields for settings. Amounts are typed as on the command line, and an empty field means unset.

import { el, labelled, select } from "./dom.js";

/** How a value is typed. `parse` throws, or returns NaN, for a text that it cannot read. @typedef {{ hint: string, parse: (text: string) => any, format: (value: any) => string, choices?: Record<string, string> }} Kind */
/** @typedef {{ label: string, kind: Kind }} Setting */

/** @param {string} hint @param {[string, number][]} units The largest first. @returns {Kind} */
function amount(hint, units) {
  return {
    hint,
    parse(text) {
      const [, number, suffix = ""] = /^(\d+(?:\.\d+)?)\s*([a-z]*)$/i.exec(text) ?? [];
      const unit = units.find(([name]) => name.toLowerCase() === suffix.toLowerCase())?.[1];
      const value = Number(number) === 0 ? 0 : Math.round(Number(number) * Number(unit));
      return Number.isSafeInteger(value) ? value : Number.NaN;
    },
    format(value) {
      const [name, unit] = units.find(([, size]) => value > 0 && value % size === 0) ?? ["", 1];
      return `${value / unit}${name}`;
    },
  };
}

export const COUNT = amount("a whole number", [["", 1]]);
export const DURATION = amount("a time such as 500ms, 30s, 10m, 2h or 7d", [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
  ["ms", 1],
]);
export const SIZE = amount("a size such as 512K, 100M or 10G", [
  ...["T", "G", "M", "K"].flatMap((letter, place) =>
    ["", "B", "iB"].map((end) => /** @type {[string, number]} */ ([letter + end, 1024 ** (4 - place)])),
  ),
  ["", 1],
  ["B", 1],
]);

/** @type {Kind} */
export const TEXT = { hint: "text", parse: String, format: String };

/** @type {Kind} */
export const SWITCH = {
  hint: "on or off",
  parse: (text) => text === "true",
  format: String,
  choices: { true: "On", false: "Off" },
};

/** Adds a word for no limit, whose value is -1. @param {Kind} kind @returns {Kind} */
export const orUnlimited = (kind) => ({
  hint: `${kind.hint}, or unlimited`,
  parse: (text) => (text.toLowerCase() === "unlimited" ? -1 : kind.parse(text)),
  format: (value) => (value === -1 ? "unlimited" : kind.format(value)),
});

/** @param {Setting} setting @param {unknown} value @param {unknown} inherited What holds while the field is empty. */
function field({ label, kind }, value, inherited) {
  const [before, otherwise] = [value, inherited].map((one) =>
    (one ?? null) === null ? "" : kind.format(one),
  );
  const input = kind.choices
    ? select([["", "Not set"], ...Object.entries(kind.choices)])
    : el("input", { placeholder: otherwise || "not set", spellcheck: "false", title: `Type ${kind.hint}.` });
  input.value = before ?? "";
  const read = () => {
    const parsed = input.value.trim() ? kind.parse(input.value.trim()) : null;
    if (Number.isNaN(parsed)) throw new Error(`${label} must be ${kind.hint}.`);
    return parsed;
  };
  return { node: labelled(label, input), read, hasChanged: () => input.value !== before };
}

/** @param {Record<string, Setting>} settings @param {Record<string, unknown>} values @param {Record<string, unknown>} [inherited] */
export function settingsForm(settings, values, inherited = {}) {
  const all = Object.entries(settings).map(([name, one]) => ({
    name,
    ...field(one, values[name], inherited[name]),
  }));
  /** Only what the user has changed, so that the rest stays as anybody else has set it. */
  const changes = () =>
    Object.fromEntries(all.filter((one) => one.hasChanged()).map((one) => [one.name, one.read()]));
  return { fields: all.map((one) => one.node), changes };
}
