// Editing the policies and limits of a namespace or a topic.

import { call, get } from "./api.js";
import { ask } from "./dialog.js";
import { el, fault, update } from "./dom.js";
import { COUNT, DURATION, orUnlimited, SIZE, SWITCH, settingsForm, TEXT } from "./settings.js";

/** @typedef {import("./settings.js").Setting} Setting */
/** A setting with its policy's path, and the conversions from and to the body there. @typedef {Setting & { path: string, read?: (body: any) => unknown, write?: (value: any) => unknown }} Policy */

/** @type {Record<string, Policy>} */
const POLICIES = {
  retentionTime: {
    label: "Retention time",
    kind: orUnlimited(DURATION),
    path: "retention",
    read: (body) => body.retentionTimeInMillis ?? Math.max(-1, body.retentionTimeInMinutes * 60_000),
    write: (value) => ({ retentionTimeInMillis: value }),
  },
  retentionSize: {
    label: "Retention size",
    kind: orUnlimited(SIZE),
    path: "retention",
    read: (body) => body.retentionSizeInBytes ?? Math.max(-1, body.retentionSizeInMB * 2 ** 20),
    write: (value) => ({ retentionSizeInBytes: value }),
  },
  ttl: {
    label: "Message TTL",
    kind: DURATION,
    path: "messageTTL",
    read: (seconds) => Math.round(seconds * 1000),
    write: (millis) => millis && millis / 1000,
  },
  compaction: { label: "Compaction threshold", kind: SIZE, path: "compactionThreshold" },
  deduplication: { label: "Deduplication", kind: SWITCH, path: "deduplication" },
};

/** @type {Record<string, Setting>} */
const LIMITS = {
  "publish-rate": { label: "Publish rate (msg/s)", kind: orUnlimited(COUNT) },
  "dispatch-rate": { label: "Dispatch rate (msg/s)", kind: orUnlimited(COUNT) },
  "max-storage": { label: "Storage quota", kind: orUnlimited(SIZE) },
  "backlog-quota": { label: "Backlog quota", kind: orUnlimited(SIZE) },
};

/** @type {Setting} */
const BACKLOG_ACTION = {
  label: "At a full backlog",
  kind: { ...TEXT, choices: { reject: "Refuse sends", hold: "Hold sends", evict: "Drop the oldest" } },
};

/** @param {(path: string) => string} pathOf @param {boolean} applied Whether inherited values count. */
async function readPolicies(pathOf, applied) {
  const each = Object.entries(POLICIES).map(async ([name, { path, read }]) => {
    const body = await get(pathOf(path), { applied });
    return [name, body !== null && read ? read(body) : body];
  });
  return Object.fromEntries(await Promise.all(each));
}

/** A limit keeps its period and its action when only its amount changes. @param {Record<string, any>} changes @param {Record<string, any>} own */
function changedLimits(changes, own) {
  const names = Object.keys(LIMITS).filter((name) => name in changes);
  if ("backlogAction" in changes) names.push("backlog-quota");
  const bounds = names.map((name) => {
    const amount = name in changes ? changes[name] : own[name] && (own[name].amount ?? -1);
    const isChosen = name === "backlog-quota" && "backlogAction" in changes;
    const action = isChosen ? changes.backlogAction : own[name]?.action;
    if (amount === undefined)
      throw new Error("To choose what happens at a full backlog, set a backlog quota.");
    const bound = { amount: amount === -1 ? null : amount, periodSeconds: own[name]?.periodSeconds, action };
    return [name, amount === null ? null : bound];
  });
  return Object.fromEntries(bounds);
}

/** @param {import("./dialog.js").Host} host @param {"namespace" | "topic"} level @param {string} name @param {string} base The path of the namespace or the topic. */
export async function editPolicies(host, level, name, base) {
  /** @param {string} path */
  const pathOf = (path) => `${base}/${path}${level === "topic" && path === "deduplication" ? "Enabled" : ""}`;
  const [values, inherited, { limits }] = await Promise.all([
    readPolicies(pathOf, false),
    readPolicies(pathOf, true),
    get(`${base}/limits`),
  ]);
  /** @type {Record<string, any>} */
  const own = {};
  for (const limit of limits) {
    inherited[limit.name] ??= limit.amount ?? -1;
    if (limit.level === level) [own[limit.name], values[limit.name]] = [limit, limit.amount ?? -1];
  }
  values.backlogAction = own["backlog-quota"]?.action;
  const form = settingsForm({ ...POLICIES, ...LIMITS, backlogAction: BACKLOG_ACTION }, values, inherited);
  const effectsShown = el("div", { role: "alert" });
  let warnedOf = "";
  const warning = "An empty field inherits its value. Write times like 7d, and sizes like 10G.";
  const fields = [...form.fields, effectsShown];
  ask({ ...host, verb: "Save", question: `Policies of ${name}`, warning, fields }, async () => {
    const changes = form.changes();
    const policies = Object.entries(POLICIES)
      .filter(([key]) => key in changes)
      .map(([key, { path, write }]) => [path, write ? write(changes[key]) : changes[key]]);
    const bounds = changedLimits(changes, own);
    const asked = JSON.stringify({ policies, limits: bounds });
    /** @type {{ effects: string[] }} */
    const { effects } = await get(`${base}/preview`, { changes: asked });
    if (effects.length > 0 && asked !== warnedOf) {
      warnedOf = asked;
      const lines = [...effects, "Nothing has been saved. To go ahead, press Save again."];
      update(effectsShown, ...lines.map((line) => el("p", {}, fault(line))));
      return null;
    }
    for (const [path, body] of policies) await call("POST", pathOf(path), body);
    if (Object.keys(bounds).length > 0) await call("POST", `${base}/limits`, bounds);
    return Object.keys(changes).length > 0 ? "The policies have been saved." : "Nothing has changed.";
  });
}
