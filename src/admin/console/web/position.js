// A choice of a place in a topic, with the field that the choice needs.

import { el, labelled, select } from "./dom.js";
import { zone } from "./format.js";

/** @param {string} label @param {Record<string, string>} choices */
export function positionField(label, choices) {
  const kind = select(choices);
  const time = el("input", { type: "datetime-local", step: 1, required: true });
  const offset = el("input", { type: "number", min: 0, max: Number.MAX_SAFE_INTEGER, required: true });
  const timeLabel = new Text();
  const [timeField, offsetField] = [labelled(timeLabel, time), labelled("Offset", offset)];
  const show = () => {
    timeField.hidden = time.disabled = kind.value !== "time";
    offsetField.hidden = offset.disabled = kind.value !== "offset";
    // The zone of the chosen day may differ from today's.
    timeLabel.data = `Time (${zone(time.value || Date.now())})`;
  };
  kind.addEventListener("change", show);
  time.addEventListener("change", show);
  show();
  const read = () => ({
    kind: kind.value,
    timeMs: Math.max(0, new Date(time.value).getTime()),
    offset: offset.valueAsNumber,
  });
  return { kind, fields: [labelled(label, kind), timeField, offsetField], read };
}
