// A key or a payload as text, as JSON or in hex.

const CONTROL = /[^\P{Cc}\t\n\r]/u;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
/** Deeper levels are not indented further, so that the text grows no faster than the payload. */
const MAX_INDENT = 20;
const HEX_COLUMNS = 16;

/** @param {any} message As the broker gives it. @param {"key" | "payload"} field */
export function bytesOf(message, field) {
  const encoded = message[`${field}_base64`];
  if (encoded !== undefined) return Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
  return message[field] === null ? null : new TextEncoder().encode(message[field]);
}

/** Null unless the field is UTF-8 without control characters. @param {any} message @param {"key" | "payload"} field @returns {string | null} */
export const textOf = (message, field) =>
  typeof message[field] === "string" && !CONTROL.test(message[field]) ? message[field] : null;

/** @param {Uint8Array} bytes */
export const hex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/** As `hexdump -C` prints it. @param {Uint8Array} bytes */
export function hexDump(bytes) {
  const lines = [];
  for (let at = 0; at < bytes.length; at += HEX_COLUMNS) {
    const row = bytes.subarray(at, at + HEX_COLUMNS);
    const letters = String.fromCharCode(...row).replace(/[^ -~]/g, ".");
    lines.push(`${at.toString(16).padStart(8, "0")}  ${hex(row).padEnd(3 * HEX_COLUMNS)} ${letters}`);
  }
  return lines.join("\n");
}

/** Changes only the spaces, since parsing would round large numbers. Null if the text is not JSON. @param {string} text */
export function indentedJson(text) {
  try {
    JSON.parse(text);
  } catch {
    return null;
  }
  let depth = 0;
  /** @param {number} change */
  const newLine = (change) => {
    depth += change;
    return `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  };
  const tokens = Array.from(text.matchAll(JSON_TOKEN), ([token]) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    return token === ":" ? ": " : token;
  });
  return tokens.join("");
}
