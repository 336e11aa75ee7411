// One whole message, in a dialog.

import { get, topicParts, topicPath } from "./api.js";
import { bytesOf, hex, hexDump, indentedJson, textOf } from "./bytes.js";
import { open } from "./dialog.js";
import { button, el, labelled, problem, quiet, select, update } from "./dom.js";
import { counted, size, time } from "./format.js";

/** A longer dump would freeze the page. */
const MAX_HEX_BYTES = 1 << 20;

/** A field as text if it is text, and otherwise in hex. @param {any} message @param {"key" | "payload"} field */
export function readable(message, field) {
  const bytes = bytesOf(message, field);
  return bytes && (textOf(message, field) ?? `hex ${hex(bytes)}`);
}

/** @param {any} message */
export const propertyLines = (message) =>
  Object.entries(message.properties)
    .map((pair) => pair.join(" = "))
    .join("\n");

/** @param {any} message */
function facts(message) {
  const all = {
    "Stored at": time(message.append_time_ms),
    "Published at": message.publish_time_ms !== message.append_time_ms && time(message.publish_time_ms),
    "Event time": message.event_time_ms !== null && time(message.event_time_ms),
    Key: readable(message, "key"),
    Properties: propertyLines(message),
    Schema: message.schema && `${message.schema.type}, version ${message.schema.version}`,
  };
  const given = Object.entries(all).filter(([, value]) => value);
  return el("dl", {}, ...given.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

/** The ways to show a payload, the most useful first. @param {any} message @param {Uint8Array} bytes */
function views(message, bytes) {
  const text = textOf(message, "payload");
  const json = text && indentedJson(text);
  const asText = { Text: () => new TextDecoder().decode(bytes) };
  const rest = bytes.length - MAX_HEX_BYTES;
  const note = rest > 0 ? `\nThe download has the other ${counted(rest, "byte")}.` : "";
  const asHex = { Hex: () => hexDump(bytes.subarray(0, MAX_HEX_BYTES)) + note };
  /** @type {Record<string, () => string>} */
  const all = {
    ...(message.decoded !== undefined && { Decoded: () => indentedJson(message.decoded) ?? "" }),
    ...(json && { JSON: () => json }),
    ...(text === null ? { ...asHex, ...asText } : { ...asText, ...asHex }),
  };
  return all;
}

/** @param {Uint8Array<ArrayBuffer>} bytes @param {string} name */
function download(bytes, name) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {any} message @param {string} fileName Without an extension. */
function payload(message, fileName) {
  const bytes = bytesOf(message, "payload");
  if (!bytes) return quiet("The payload is null.");
  const all = views(message, bytes);
  const view = select(Object.keys(all).map((name) => [name, name]));
  const shown = el("pre", { class: "payload", tabindex: 0, role: "region", "aria-label": "Payload" });
  const show = () => {
    shown.textContent = all[view.value]?.() ?? "";
    shown.classList.toggle("columns", view.value === "Hex");
  };
  view.addEventListener("change", show);
  show();
  const extension = all.JSON ? "json" : textOf(message, "payload") === null ? "bin" : "txt";
  return el(
    "div",
    {},
    el(
      "div",
      { class: "controls" },
      labelled("Show as", view),
      button("Download", () => download(bytes, `${fileName}.${extension}`)),
      el("span", { class: "quiet" }, size(bytes.length)),
    ),
    message.decode_error && problem(`The schema does not decode it: ${message.decode_error}`),
    shown,
  );
}

/** @param {HTMLElement} neighbour @param {string} partition The partition's name, or that of a topic without partitions. @param {number} offset */
export async function openMessage(neighbour, partition, offset) {
  const { local } = topicParts(partition);
  const body = el("div", {}, quiet("Reading…"));
  const close = button("Close", () => dialog.close(), { autofocus: true });
  const title = el("div", { class: "controls title" }, el("h2", {}, `Offset ${offset} of ${local}`), close);
  const dialog = open("Message", neighbour, title, body);
  dialog.classList.add("large");
  try {
    const { messages } = await get(`${topicPath(partition)}/peek`, { from: offset, count: 1, decode: true });
    if (messages[0]?.offset !== offset) throw new Error("The message has been deleted.");
    body.replaceChildren(facts(messages[0]), payload(messages[0], `${local}-${offset}`));
  } catch (error) {
    update(body, problem(error));
  }
}
