// Sending a test message to a topic or through a router.

import { call, shortName, topicPath } from "./api.js";
import { ask } from "./dialog.js";
import { el, labelled, select } from "./dom.js";

/** @param {string} text A `name=value` on each line. */
function parseProperties(text) {
  const pairs = text
    .split("\n")
    .filter((line) => line.trim())
    .map((line) => {
      const at = line.indexOf("=");
      if (at < 1) throw new Error(`The property “${line}” must have the form name=value.`);
      return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
    });
  return Object.fromEntries(pairs);
}

/** @param {string} text */
function hexToBase64(text) {
  const digits = text.replace(/\s/g, "");
  if (digits.length % 2 || /[^\da-f]/i.test(digits))
    throw new Error("A payload in hex must be pairs of hex digits, such as ff 00.");
  return btoa(digits.replace(/../g, (pair) => String.fromCharCode(Number.parseInt(pair, 16))));
}

/** @param {import("./dialog.js").Host} host @param {string} topic @param {number} partitions Zero if it has none. */
export function send(host, topic, partitions) {
  const payload = el("textarea", { rows: 6, autofocus: true, spellcheck: "false" });
  const [encoding, key] = [select({ text: "Text", hex: "Hex" }), el("input", { placeholder: "none" })];
  const properties = el("textarea", { rows: 2, placeholder: "name=value, one on each line" });
  const partition = el("input", { type: "number", min: 0, max: partitions - 1, placeholder: "by the key" });
  const fields = [
    labelled("Payload", payload),
    labelled("Written as", encoding),
    labelled("Key", key),
    labelled("Properties", properties),
    partitions > 0 && labelled("Partition", partition),
  ];
  const question = `Send a message to ${shortName(topic)}`;
  const warning = "Consumers receive it like any other message.";
  ask({ ...host, verb: "Send", question, warning, fields }, async () => {
    const to = partition.value ? `${topic}-partition-${partition.valueAsNumber}` : topic;
    /** @type {{ copies: number, partitions: string[] }} */
    const sent = await call("POST", `${topicPath(to)}/send`, {
      key: key.value || null,
      properties: parseProperties(properties.value),
      ...(encoding.value === "hex"
        ? { payload_base64: hexToBase64(payload.value) }
        : { payload: payload.value }),
    });
    if (sent.copies === 0) return "No binding matches the message, so it has been dropped.";
    const places = sent.partitions.slice(0, 10).map(shortName);
    if (places.length < sent.copies) places.push(`${sent.copies - places.length} topics that are not shown`);
    return `The message has been sent to ${places.join(", ")}.`;
  });
}
