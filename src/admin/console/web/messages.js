// The message browser. It reads without a subscription, so it consumes nothing.

import { ApiError, get, partitionCount, topicPath } from "./api.js";
import {
  button,
  card,
  el,
  form,
  labelled,
  problem,
  quiet,
  select,
  setEnabled,
  table,
  update,
} from "./dom.js";
import { counted, size, time } from "./format.js";
import { openMessage, propertyLines, readable } from "./message.js";
import { positionField } from "./position.js";

/** @typedef {{ messages: any[], before: string, after: string, hasEarlier: boolean, hasLater: boolean }} Page */
/** Where a page starts, and in which direction it is read. @typedef {{ backwards?: boolean, at?: string, from?: number, fromTime?: number }} Start */

const PAGE = 25;
const MAX_CHARACTERS = 200;
/** The broker merges no more partitions than this into one list. */
const MAX_MERGED_PARTITIONS = 256;
/** A filter that matches nothing would otherwise read a whole topic unasked. */
const SEARCH_MS = 5000;

/** @param {string | null} text */
const shortened = (text) =>
  text && el("pre", {}, text.slice(0, MAX_CHARACTERS), text.length > MAX_CHARACTERS && "…");

/** @param {any} one */
const opener = ({ partition, offset }) =>
  el(
    "button",
    {
      type: "button",
      value: `${partition} ${offset}`,
      "aria-label": `Open offset ${offset} of partition ${partition}`,
    },
    "Open",
  );

/** @type {import("./dom.js").Column<any>[]} */
const COLUMNS = [
  ["Partition", (one) => `${one.partition}`, "number"],
  ["Offset", (one) => `${one.offset}`, "number"],
  ["Stored at", (one) => time(one.append_time_ms), "brief"],
  ["Key", (one) => shortened(readable(one, "key"))],
  ["Properties", (one) => shortened(propertyLines(one))],
  ["Payload", (one) => shortened(readable(one, "payload"))],
  ["Size", (one) => (one.payload_bytes === null ? "null" : size(one.payload_bytes)), "number"],
  ["", opener, "number"],
];

/** Each call to the broker does a bounded amount of work, so a page may take several. @param {string} path @param {string} filter @param {Start} start @param {() => boolean} isWanted */
async function readPage(path, filter, start, isWanted) {
  const [began, { backwards }] = [performance.now(), start];
  /** @type {Page} */
  let page = await get(path, { ...start, filter, count: PAGE });
  const isShort = () => page.messages.length < PAGE && (backwards ? page.hasEarlier : page.hasLater);
  while (isShort() && isWanted() && performance.now() - began < SEARCH_MS) {
    const at = backwards ? page.before : page.after;
    /** @type {Page} */
    const more = await get(path, { backwards, at, filter, count: PAGE - page.messages.length });
    const [first, last] = backwards ? [more, page] : [page, more];
    const messages = [...first.messages, ...last.messages];
    page = { ...first, messages, after: last.after, hasLater: last.hasLater };
  }
  return { page, isCutShort: isShort() };
}

/** What to read: the filter, the partitions and the place to start. @param {string} topic */
function choices(topic) {
  const filter = el("input", { placeholder: "region = 'eu' AND total > 100", spellcheck: "false" });
  const from = positionField("From", {
    earliest: "The earliest",
    latest: "The latest",
    recent: "5 minutes ago",
    time: "A time",
    offset: "An offset",
  });
  const partition = select({});
  const partitionField = labelled("Partition", partition);
  partitionField.hidden = true;
  let partitions = 0;
  const learnPartitions = async () => {
    const [known, chosen] = [partitions, partition.value];
    partitions = await partitionCount(topic);
    if (partitions === known) return;
    const each = Array.from({ length: partitions }, (_, index) => new Option(`${index}`));
    partition.replaceChildren(
      ...(partitions > MAX_MERGED_PARTITIONS ? [] : [new Option("All", "")]),
      ...each,
    );
    if (chosen) partition.value = chosen;
    partitionField.hidden = partitions === 0;
  };
  /** @param {string} index */
  const nameOf = (index) => (partitions > 0 && index ? `${topic}-partition-${index}` : topic);
  const read = () => {
    const { kind, timeMs, offset } = from.read();
    /** @type {Record<string, Start>} */
    const starts = {
      latest: { backwards: true },
      recent: { fromTime: Date.now() - 300_000 },
      time: { fromTime: timeMs },
      offset: { from: offset },
    };
    const path = `${topicPath(nameOf(partition.value))}/browse`;
    return { path, filter: filter.value.trim(), start: starts[kind] ?? {} };
  };
  const fields = [labelled("Filter", filter, "wide"), partitionField, ...from.fields];
  return { fields, selects: [partition, from.kind], learnPartitions, nameOf, read };
}

/** Keeps the table of messages, and the buttons that turn its pages. */
class Browser {
  /** @type {Page | undefined} */
  #page;
  #source = { path: "", filter: "" };
  #asked = 0;
  #isReading = false;
  /** A read that has failed for want of the broker, and is to be repeated. @type {Start | undefined} */
  #failed;
  #status = el("span", { class: "quiet", role: "status" });
  #previous = button("Previous", () => this.#show({ at: this.#page?.before, backwards: true }));
  #next = button("Next", () => this.#show({ at: this.#page?.after }));
  #tail = el("input", { type: "checkbox" });
  body = el("div");
  controls = el(
    "div",
    { class: "controls" },
    this.#previous,
    this.#next,
    button("Latest", () => this.showLatest()),
    el("label", {}, this.#tail, "Live tail"),
    this.#status,
  );

  constructor() {
    this.#tail.addEventListener("change", () =>
      this.#show({ backwards: true, at: this.#tail.checked ? undefined : this.#page?.after }),
    );
  }

  /** @param {{ path: string, filter: string, start: Start }} choice */
  begin({ start, ...source }) {
    this.#source = source;
    return this.#show(this.#tail.checked ? { backwards: true } : start);
  }

  showLatest() {
    return this.#show({ backwards: true });
  }

  async refresh() {
    if (this.#isReading) return;
    if (this.#failed) return this.#show(this.#failed);
    if (!this.#page) return;
    const [mine, shown, { path, filter }] = [this.#asked, this.#page, this.#source];
    // Without the tail, this only finds out whether there is a next page by now.
    if (!this.#tail.checked && shown.hasLater) return;
    /** @type {Page} */
    const more = await get(path, { at: shown.after, filter, count: this.#tail.checked ? PAGE : 1 });
    if (mine !== this.#asked) return;
    if (!this.#tail.checked) {
      if (more.messages.length === 0 && !more.hasLater && more.after === shown.after) return;
      if (shown.messages.length === 0 && !shown.hasEarlier) return this.#show({ at: shown.after });
      return this.#draw({ ...shown, hasLater: true });
    }
    // A tail that has fallen behind jumps to the end. With a filter that takes long, so nothing waits for it.
    if (more.hasLater) return void this.showLatest();
    this.#draw({ ...more, messages: [...shown.messages, ...more.messages].slice(-PAGE) });
  }

  /** @param {Start} start */
  async #show(start) {
    const mine = ++this.#asked;
    const isWanted = () => mine === this.#asked && this.body.isConnected;
    this.#isReading = true;
    if (!this.#tail.checked && !this.#failed) this.#status.textContent = "Reading…";
    try {
      const { page, isCutShort } = await readPage(this.#source.path, this.#source.filter, start, isWanted);
      if (!isWanted()) return;
      this.#failed = undefined;
      this.#draw(page, isCutShort);
    } catch (error) {
      if (!isWanted()) return;
      const status = error instanceof ApiError ? error.status : 0;
      [this.#page, this.#failed] = [undefined, [400, 403, 412].includes(status) ? undefined : start];
      const denied = "This role may not consume from the topic, so it cannot see its messages.";
      update(this.body, status === 403 ? quiet(denied) : problem(error));
      for (const one of [this.#previous, this.#next]) setEnabled(one, false);
      this.#status.textContent = "";
    }
    this.#isReading = false;
  }

  /** @param {Page} page */
  #draw(page, isCutShort = false) {
    const isTailing = this.#tail.checked;
    const none = this.#source.filter ? "No message matches." : "There are no messages there.";
    this.#page = page;
    update(this.body, table(COLUMNS, page.messages, isCutShort ? "Nothing has matched so far." : none));
    setEnabled(this.#previous, page.hasEarlier && !isTailing);
    setEnabled(this.#next, page.hasLater && !isTailing);
    const status = `${counted(page.messages.length, "message")}, the oldest first. Reading here consumes nothing.`;
    update(this.#status, new Text(isTailing ? "Following the latest messages." : status));
  }
}

/** @param {string} topic */
export function messages(topic) {
  const [chosen, browser] = [choices(topic), new Browser()];
  const show = el("button", { class: "main", type: "submit" }, "Show");
  const controls = form(
    () => browser.begin(chosen.read()),
    el("div", { class: "controls" }, ...chosen.fields, show),
  );
  for (const one of chosen.selects)
    one.addEventListener("change", () => controls.checkValidity() && controls.requestSubmit());
  browser.body.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    const [partition = "", offset] = target.value.split(" ");
    openMessage(browser.controls, chosen.nameOf(partition), Number(offset));
  });
  let hasBegun = false;
  const refresh = async () => {
    await chosen.learnPartitions();
    if (hasBegun) return browser.refresh();
    hasBegun = true;
    return browser.begin(chosen.read());
  };
  const node = card("Messages", controls, browser.body, browser.controls);
  return { node, refresh, showLatest: () => browser.showLatest() };
}
