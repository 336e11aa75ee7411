// Creating a topic, adding partitions to it, and deleting it.

import { call, pathOf, shortName, topicParts, topicPath } from "./api.js";
import { ask } from "./dialog.js";
import { el, go, labelled } from "./dom.js";
import { counted } from "./format.js";

/** @typedef {import("./dialog.js").Host} Host */

/** @param {Host} host @param {string} suggested A namespace, or its start. */
export function createTopic(host, suggested) {
  const namespace = el("input", { value: suggested, required: true, placeholder: "tenant/namespace" });
  const name = el("input", { required: true, autofocus: true, spellcheck: "false" });
  const partitions = el("input", { type: "number", min: 1, placeholder: "none" });
  const fields = [
    labelled("Namespace", namespace),
    labelled("Name", name),
    labelled("Partitions", partitions),
  ];
  const warning = "A topic with partitions can get more later. A topic without partitions cannot.";
  ask({ ...host, verb: "Create", question: "Create a topic", warning, fields }, async () => {
    const [parts, local] = [namespace.value.trim().split("/"), name.value.trim()];
    if (parts.length !== 2) throw new Error("A namespace has the form tenant/namespace.");
    const path = pathOf("persistent", ...parts, local);
    if (partitions.value) await call("PUT", `${path}/partitions`, partitions.valueAsNumber);
    else await call("PUT", path);
    go("topic", `persistent://${parts.join("/")}/${local}`);
    return "The topic has been created.";
  });
}

/** @param {Host} host @param {string} topic @param {number} partitions */
export function addPartitions(host, topic, partitions) {
  if (partitions === 0) throw new Error("This topic was created without partitions, so it cannot get any.");
  const total = el("input", { type: "number", min: partitions + 1, value: partitions + 1, required: true });
  const question = `Add partitions to ${shortName(topic)}?`;
  const warning = `It has ${counted(partitions, "partition")}, and can never have fewer. Adding some changes which partition a key is sent to, so a key's messages are not in order across the change.`;
  ask(
    { ...host, verb: "Add", question, warning, fields: [labelled("Partitions in all", total)] },
    async () => {
      await call("POST", `${topicPath(topic)}/partitions`, total.valueAsNumber);
      return `It now has ${counted(total.valueAsNumber, "partition")}.`;
    },
  );
}

/** @param {Host} host @param {string} topic @param {number} partitions */
export function deleteTopic(host, topic, partitions) {
  const { tenant, namespace, local } = topicParts(topic);
  const typed = el("input", { required: true, spellcheck: "false" });
  const question = `Delete ${shortName(topic)}?`;
  const warning = "Its messages, subscriptions and schemas are deleted with it. This cannot be undone.";
  ask(
    { ...host, verb: "Delete", question, warning, fields: [labelled("Type its name", typed)] },
    async () => {
      if (typed.value !== local) throw new Error(`To delete the topic, type “${local}”.`);
      await call("DELETE", `${topicPath(topic)}${partitions > 0 ? "/partitions" : ""}`);
      go("namespace", `${tenant}/${namespace}`);
      return "The topic has been deleted.";
    },
  );
}
