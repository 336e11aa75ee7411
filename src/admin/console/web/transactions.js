// A topic's open transactions. The card stays hidden until the topic has had one.

import { call, topicPath } from "./api.js";
import { ask } from "./dialog.js";
import { card, el, quiet, table, update } from "./dom.js";
import { count, span } from "./format.js";

/** @param {string} topic @returns {import("./dom.js").Part} */
export function transactions(topic) {
  const path = `${topicPath(topic)}/transactions`;
  const [body, outcome] = [el("div"), el("div", { role: "status" })];
  const node = card("Open transactions", body, outcome);
  node.hidden = true;

  const refresh = async () => {
    /** @type {{ transactions: any[], hasMore: boolean }} */
    const found = await call("GET", path);
    node.hidden &&= found.transactions.length === 0;
    update(
      body,
      table(
        [
          ["Id", (one) => one.id],
          ["Owner", (one) => one.transactionalId ?? one.role],
          ["Age", (one) => span(one.ageMs), "number"],
          ["Timeout", (one) => span(one.timeoutMs), "number"],
          ["Messages", (one) => count(one.messages), "number"],
          ["Acks", (one) => count(one.acks), "number"],
          ["Holds back partitions", (one) => one.blockedPartitions.join(", ")],
          ["", (one) => el("button", { type: "button", value: one.id }, "Abort…")],
        ],
        found.transactions,
        "None is open.",
      ),
      ...(found.hasMore ? [quiet("These are the oldest, and more are open.")] : []),
    );
  };

  body.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    const id = target.value;
    const question = `Abort transaction ${id}?`;
    const warning =
      "On every topic that it uses, its messages are never delivered, and what it has acked is delivered again.";
    ask({ verb: "Abort", question, warning, fields: [], outcome, refresh }, async () => {
      await call("POST", `${path}/${id}/abort`);
      return `Transaction ${id} has been aborted.`;
    });
  });
  return { node, refresh };
}
