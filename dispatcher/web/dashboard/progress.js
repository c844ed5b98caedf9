// Shows how far a sweep has come, as a bar with a colour for each state and in words.

import { h } from "./dom.js";
import { totalOf } from "./filters.js";
import { number } from "./format.js";

const ORDER = ["succeeded", "failed", "cancelled", "running", "queued"];
/** The least share of the bar that a state gets, so that one failure in 100,000 shows. */
const LEAST_SHARE = 0.02;

const statesIn = (counts) => ORDER.filter((state) => counts[state]);

export function progressText(counts) {
  return statesIn(counts).map((state) => `${number(counts[state])} ${state}`).join(", ");
}

export function progressBar(counts) {
  const total = totalOf(counts);
  const parts = [];
  let x = 0;
  for (const state of statesIn(counts)) {
    const width = Math.max(LEAST_SHARE, counts[state] / total);
    parts.push(h(`rect.part-${state}`, { x, width, height: 1 }));
    x += width;
  }
  const shape = { viewBox: `0 0 ${x} 1`, preserveAspectRatio: "none" };
  return h("svg.progress", { ...shape, role: "img", "aria-label": progressText(counts) }, parts);
}
