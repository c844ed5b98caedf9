// The boxes by which rows are ticked, and the bar that acts on those or on all that match.

import { bulkActions } from "./actions.js";
import { h } from "./dom.js";
import { statesPresent } from "./filters.js";
import { count, number } from "./format.js";
import { redraw } from "./paced.js";

// Ticks belong to one page of one listing, so nothing that is out of sight is ever acted on.
const ticked = new Set();
addEventListener("hashchange", () => ticked.clear());

const keyOf = ({ job, sweep }) => sweep?.first_id ?? job.id;
const isTicked = (row) => ticked.has(keyOf(row));

/** Return a table's column of boxes. Each row is {job, sweep, selected}, as the API groups them. */
export function tickColumn(rows) {
  const nameOf = ({ job, sweep }) => (sweep ? `sweep ${sweep.first_id}` : job.id);
  return [box("Tick all rows", rows), (row) => box(`Tick ${nameOf(row)}`, [row]), "tick"];
}

// A refresh cannot set an <input> that has been clicked, so a box is a button in that role.
function box(label, rows) {
  function onclick(event) {
    const tick = !rows.every(isTicked);
    for (const row of rows) {
      if (tick) ticked.add(keyOf(row));
      else ticked.delete(keyOf(row));
    }
    event.currentTarget.setAttribute("aria-checked", String(tick));
    redraw();
  }
  let state = "false";
  if (rows.every(isTicked)) state = "true";
  else if (rows.some(isTicked)) state = "mixed";
  const role = { role: "checkbox", "aria-checked": state, "aria-label": label };
  return h("button", { type: "button", ...role, onclick });
}

/** Return the selection of those of a sweep's jobs that `selection` picks. */
export function inSweep(sweep, selection) {
  return { ...selection, from_id: sweep.first_id, to_id: sweep.last_id };
}

/** Return the bar of actions for the ticked rows, or with none for all of a listing's jobs. */
export function actionBar(rows, selection, { counts, total }) {
  const chosen = rows.filter(isTicked);
  if (!chosen.length) {
    if (!total) return h("div");
    return h("div.action-bar", { "data-key": "all" },
      h("span.quiet", total === 1 ? "The 1 job that matches:" : `All ${number(total)} that match:`),
      bulkActions([selection], statesPresent(counts, selection), "all that match"));
  }
  const jobs = chosen.reduce((sum, row) => sum + row.selected, 0);
  const states = chosen.flatMap(({ job, sweep }) =>
    sweep ? statesPresent(sweep.counts, selection) : job.state);
  return h("div.action-bar", { "data-key": "ticked" },
    h("strong", `${count(jobs, "job")} ticked:`),
    bulkActions(selectionsOf(chosen, selection), states, "the ticked jobs"));
}

/** Return selections for the rows, oldest first, so that a rerun repeats parents first. */
function selectionsOf(rows, selection) {
  const selections = [];
  for (const { job, sweep } of rows.toSorted((a, b) => (keyOf(a) < keyOf(b) ? -1 : 1))) {
    const last = selections.at(-1);
    if (sweep) selections.push(inSweep(sweep, selection));
    else if (last && !last.from_id) last.id += `,${job.id}`;
    else selections.push({ id: job.id });
  }
  return selections;
}
