// Numbers, sizes and times as people read them.

import { el } from "./dom.js";

const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export const count = (value) => Math.round(value).toLocaleString("en");

/** @param {number} value */
export const short = (value) => SHORT.format(value < 10 ? Math.round(value * 10) / 10 : value);

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value @param {[string, number][]} units The largest first. */
function scaled(value, units) {
  const [name, unit] = units.find(([, size], place) => value >= size || place === units.length - 1) ?? [
    "",
    1,
  ];
  return `${Number((value / unit).toFixed(value < 10 * unit ? 1 : 0))} ${name}`;
}

/** @param {number} bytes */
export const size = (bytes) =>
  scaled(bytes, [
    ["TiB", 2 ** 40],
    ["GiB", 2 ** 30],
    ["MiB", 2 ** 20],
    ["KiB", 2 ** 10],
    ["B", 1],
  ]);

/** @param {number} millis */
export const span = (millis) =>
  millis > 0
    ? scaled(millis, [
        ["d", 86_400_000],
        ["h", 3_600_000],
        ["min", 60_000],
        ["s", 1000],
        ["ms", 1],
        ["µs", 0.001],
      ])
    : "–";

/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;

/** The browser's own zone at that time, as in UTC+05:30. @param {number | string} when */
export function zone(when) {
  const minutes = -new Date(when).getTimezoneOffset();
  if (!minutes) return "UTC";
  return `UTC${minutes > 0 ? "+" : "-"}${new Date(Math.abs(minutes) * 60_000).toISOString().slice(11, 16)}`;
}

/** @param {number | string} when */
export const time = (when) => `${new Date(when).toLocaleString("sv")} ${zone(when)}`;

/** @param {number} share */
export function usage(share) {
  return el(
    "span",
    {},
    el("meter", { value: share.toFixed(2), low: 0.75, high: 0.9, optimum: 0 }),
    ` ${percent(share)}`,
  );
}
