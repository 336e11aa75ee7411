// Building the page. A string always becomes a text node, so no name or payload can become markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean>} Attributes */
/** A part of a page, and how it is brought up to date. @typedef {{ node: HTMLElement, refresh?: () => Promise<void> }} Part */

/** A heading, a cell and a class. @template T @typedef {[string, (row: T) => Child, string?]} Column */

/** A table shows no more, so that a topic with very many clients leaves the page usable. */
const MAX_ROWS = 500;

/** @template {Element} T @param {T} element @param {Attributes} attributes @param {Child[]} children */
export function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : `${value}`);
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @template {keyof HTMLElementTagNameMap} K @param {K} tag @param {Attributes} [attributes] @param {Child[]} children */
export function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} label @param {() => void} act @param {Attributes} [attributes] */
export function button(label, act, attributes = {}) {
  const made = el("button", { type: "button", ...attributes }, label);
  made.addEventListener("click", () => made.ariaDisabled === "true" || act());
  return made;
}

/** Unlike `disabled`, this leaves the focus on the button. @param {HTMLButtonElement} target @param {boolean} isEnabled */
export function setEnabled(target, isEnabled) {
  target.ariaDisabled = `${!isEnabled}`;
}

/** @param {Child} label @param {HTMLElement} field @param {"wide"} [kind] */
export const labelled = (label, field, kind) =>
  el("label", { class: kind ?? false }, el("span", {}, label), field);

/** @param {Record<string, string> | (string | number)[][]} labels By value, or as pairs of a value and a label. */
export function select(labels) {
  const pairs = Array.isArray(labels) ? labels : Object.entries(labels);
  return el("select", {}, ...pairs.map(([value, label]) => new Option(`${label}`, `${value}`)));
}

/** @param {() => void} act @param {Child[]} children */
export function form(act, ...children) {
  const made = el("form", {}, ...children);
  made.addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
  return made;
}

/** @param {string[]} route */
const addressOf = (route) => `#/${route.map(encodeURIComponent).join("/")}`;

/** @param {string} label @param {string[]} route */
export const link = (label, ...route) => el("a", { href: addressOf(route) }, label);

/** @param {string[]} route */
export function go(...route) {
  location.hash = addressOf(route);
}

/** @param {string} title @param {Child[]} children */
export function card(title, ...children) {
  return el("section", { "aria-label": title }, el("h2", {}, title), ...children);
}

/** @param {string} text */
export const quiet = (text) => el("p", { class: "quiet" }, text);

/** @param {string} text */
export const fault = (text) => el("span", { class: "error" }, text);

/** @param {unknown} error */
export const problem = (error) =>
  el("p", { class: "error", role: "alert" }, error instanceof Error ? error.message : `${error}`);

/** @param {[string, string][]} figures */
export function tiles(figures) {
  return figures.map(([label, value]) =>
    el("section", { "aria-label": label }, el("span", { class: "quiet" }, label), el("b", {}, value)),
  );
}

/**
 * @template T
 * @param {Column<T>[]} columns
 * @param {T[]} rows
 * @param {string} empty What is said in place of no rows.
 */
export function table(columns, rows, empty) {
  if (rows.length === 0) return quiet(empty);
  const head = el("tr", {}, ...columns.map(([title, , kind]) => el("th", { class: kind ?? false }, title)));
  const body = rows
    .slice(0, MAX_ROWS)
    .map((row) =>
      el(
        "tr",
        {},
        ...columns.map(([title, cell, kind]) =>
          el("td", { class: kind ?? false, "data-label": title }, cell(row)),
        ),
      ),
    );
  return el(
    "div",
    {},
    el("table", {}, el("thead", {}, head), el("tbody", {}, ...body)),
    rows.length > MAX_ROWS && quiet(`These are the first ${MAX_ROWS} of ${rows.length}.`),
  );
}

/** @param {Node} parent @param {Node[]} children */
function patch(parent, children) {
  const had = [...parent.childNodes];
  for (const extra of had.splice(children.length)) extra.remove();
  children.forEach((child, place) => {
    const old = had[place];
    if (!old) parent.appendChild(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) patch(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
}

/**
 * Changes only what differs, so that a selection stays. The focus follows its link or button to another row,
 * and stays on `parent` if that row is gone. The children may have no listeners.
 * @param {HTMLElement} parent @param {Node[]} children
 */
export function update(parent, ...children) {
  const focused = document.activeElement;
  patch(parent, children);
  if (!focused || focused.isConnected) return;
  const twin = [...parent.querySelectorAll("a, button")].find((one) => one.isEqualNode(focused));
  if (!twin) parent.tabIndex = -1;
  (twin instanceof HTMLElement ? twin : parent).focus({ preventScroll: true });
}
