// The limits in force somewhere, and how much of each is in use.

import { getIfAllowed } from "./api.js";
import { card, el, table, update } from "./dom.js";
import { count, size, usage } from "./format.js";

/** @typedef {{ name: string, text: string, level: string, amount: number | null, used: number | null }} Limit */

/** @param {Limit} limit */
function inUse({ name, amount, used }) {
  if (used === null || amount === null) return "";
  return el(
    "span",
    {},
    `${name === "max-storage" ? size(used) : count(used)} `,
    usage(amount ? used / amount : 1),
  );
}

/** It shows only if there are some that the role may see. @param {string} path */
export function limits(path) {
  const body = el("div");
  const node = card("Limits and quotas", body);
  node.hidden = true;
  const refresh = async () => {
    /** @type {Limit[]} */
    const rows = (await getIfAllowed(`${path}/limits`))?.limits ?? [];
    node.hidden = rows.length === 0;
    update(
      body,
      table(
        [
          ["Limit", (row) => row.name],
          ["Value", (row) => row.text],
          ["Set on", (row) => `the ${row.level}`],
          ["In use", inUse, "number"],
        ],
        rows,
        "",
      ),
    );
  };
  return { node, refresh };
}
