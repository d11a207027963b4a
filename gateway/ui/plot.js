import { element } from "./dom.js";

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Draws the values, oldest first, on an axis from zero, under the latest of them.
export function plot(figure, values, format, span) {
  const peak = Math.max(...values, 0);
  const level = values.length === 1 ? [...values, ...values] : values;
  const points = level.map((value, index) => `${(100 * index) / (level.length - 1)},${40 - (34 * value) / (peak || 1)}`);
  const chart = shape("svg", { viewBox: "0 0 100 41", preserveAspectRatio: "none", "aria-hidden": true });
  if (points.length) {
    chart.append(shape("polygon", { points: `0,41 ${points.join(" ")} 100,41` }));
    chart.append(shape("polyline", { points: points.join(" ") }));
  }
  figure.replaceChildren(
    figure.firstElementChild,
    element("strong", "", values.length ? format(values.at(-1)) : "–"),
    element("small", "muted", values.length ? `peak ${format(peak)}, ${span}` : "nothing yet"),
    chart,
  );
}
