// A list that the broker searches, sorts and cuts into pages, so that its length does not matter.

import { button, el, problem, setEnabled, update } from "./dom.js";
import { count } from "./format.js";

const PAGE = 25;
const TYPING_MS = 200;

/**
 * @param {(page: { skip: number, count: number }) => Promise<{ total: number, nodes: Node[] }>} load
 * @param {(HTMLInputElement | HTMLSelectElement)[]} [choices] A change to any of these turns to the first page.
 */
export function paged(load, choices = []) {
  const [body, place] = [el("div"), el("span", { class: "quiet" })];
  let [skip, asked, typing] = [0, 0, 0];
  /** @param {number} to */
  const turn = (to) => {
    skip = to;
    refresh().catch((error) => update(body, problem(error)));
  };
  const previous = button("Previous", () => turn(Math.max(0, skip - PAGE)));
  const next = button("Next", () => turn(skip + PAGE));
  const pager = el("div", { class: "controls", hidden: true }, previous, next, place);
  for (const choice of choices) {
    choice.addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => turn(0), TYPING_MS);
    });
  }

  async function refresh() {
    const mine = ++asked;
    const { total, nodes } = await load({ skip, count: PAGE });
    if (mine !== asked) return;
    if (skip > 0 && skip >= total) return turn(0);
    update(body, ...nodes);
    pager.hidden = total <= PAGE;
    setEnabled(previous, skip > 0);
    setEnabled(next, skip + PAGE < total);
    place.textContent = `${count(skip + 1)} to ${count(Math.min(total, skip + PAGE))} of ${count(total)}`;
  }
  return { node: el("div", {}, body, pager), refresh, hasPages: () => !pager.hidden };
}
