// Creating a subscription, editing its filter and queue policy, and deleting it.

import { call, get, shortName, subscriptionPath } from "./api.js";
import { ask } from "./dialog.js";
import { el, go, labelled, select } from "./dom.js";
import { counted } from "./format.js";
import { COUNT, DURATION, SIZE, settingsForm, TEXT } from "./settings.js";

/** @typedef {import("./dialog.js").Host} Host */

/** By the names that the API has. @type {Record<string, import("./settings.js").Setting>} */
export const QUEUE_POLICY = {
  filter: { label: "Filter", kind: TEXT },
  deliveryLimit: { label: "Delivery limit", kind: COUNT },
  deadLetterTopic: { label: "Dead-letter topic", kind: TEXT },
  backoffMs: { label: "First back-off", kind: DURATION },
  maxBackoffMs: { label: "Longest back-off", kind: DURATION },
  ackDeadlineMs: { label: "Ack deadline", kind: DURATION },
  expireAfterMs: { label: "Expire after", kind: DURATION },
  maxLength: { label: "Most messages", kind: COUNT },
  maxLengthBytes: { label: "Most bytes", kind: SIZE },
  overflow: {
    label: "When it is full",
    kind: { ...TEXT, choices: { "drop-oldest": "Drop the oldest", refuse: "Refuse sends" } },
  },
};

/** @param {Host} host @param {string} topic */
export function createSubscription(host, topic) {
  const name = el("input", { required: true, autofocus: true, spellcheck: "false" });
  const start = select({ latest: "The next message", earliest: "The earliest message" });
  const policy = settingsForm(QUEUE_POLICY, {});
  const fields = [labelled("Name", name), labelled("Start at", start), ...policy.fields];
  const question = `Create a subscription of ${shortName(topic)}`;
  const warning =
    "The topic keeps every message until the subscription has acked it. Only the name is needed.";
  ask({ ...host, verb: "Create", question, warning, fields }, async () => {
    const position = start.value === "earliest" ? { entryId: -1 } : {};
    await call("PUT", subscriptionPath(topic, name.value.trim()), { ...position, policy: policy.changes() });
    return "The subscription has been created.";
  });
}

/** @param {Host} host @param {string} topic @param {string} name */
export async function editSubscription(host, topic, name) {
  const path = `${subscriptionPath(topic, name)}/policy`;
  const { fields, changes } = settingsForm(QUEUE_POLICY, await get(path));
  const question = `Filter and policy of “${name}”`;
  const warning =
    "A change applies to the backlog too, so a filter, an expiry or a maximum can remove messages from it at once.";
  ask({ ...host, verb: "Save", question, warning, fields }, async () => {
    await call("POST", path, changes());
    return "The policy has been saved.";
  });
}

/** @param {Host} host @param {string} topic @param {string} name */
export async function deleteSubscription(host, topic, name) {
  const path = subscriptionPath(topic, name);
  const { backlog } = await get(`${path}/why`);
  const warning = `Its position is lost, and its backlog of ${counted(backlog, "message")} may be deleted.`;
  ask(
    { ...host, verb: "Delete", question: `Delete subscription “${name}”?`, warning, fields: [] },
    async () => {
      await call("DELETE", path);
      go("topic", topic);
      return "The subscription has been deleted.";
    },
  );
}
