// The list of jobs, with each sweep as one row. The daemon filters, groups and pages it.

import { bulkActions, jobActions, mayAct } from "./actions.js";
import { h } from "./dom.js";
import {
  ALL_FIELDS, asSelection, filterForm, readFilter, stateChoices, statesPresent, totalOf,
} from "./filters.js";
import { dollars, elapsed, number } from "./format.js";
import { getPaced } from "./paced.js";
import {
  badge, failure, jobLink, link, pageLink, position, sentence, stackedTable,
} from "./parts.js";
import { progressBar, progressText } from "./progress.js";
import { actionBar, inSweep, tickColumn } from "./ticks.js";

export const PAGE_SIZE = 50;
/** The fields of the filter that can tell one sweep's jobs apart. */
export const SWEEP_FIELDS = ["name", "label", "worker", "id"];

export async function jobs({ me, query }) {
  const fields = ALL_FIELDS.filter((name) => name !== "user" || me.role !== "user");
  const filter = readFilter(query, fields);
  const selection = asSelection(filter);
  const heading = [h("h1", "Jobs"), filterForm("jobs", fields, filter)];
  const place = { before: query.before, after: query.after, limit: PAGE_SIZE };
  let page;
  try {
    page = await getPaced("jobs/grouped", { ...selection, ...place });
  } catch (refusal) {
    if (refusal.status !== 422) throw refusal;
    return [heading, failure(refusal.message)];
  }
  let empty = "No job has been submitted yet.";
  if (page.total) empty = "No older job matches.";
  else if (Object.keys(filter).length) empty = "No job matches.";
  return [
    heading,
    stateChoices("jobs", filter, page.counts),
    h("section.job-list",
      mayAct(me) && actionBar(page.items, selection, page),
      groupTable(page.items, empty, filter, me)),
    pager(page, filter),
  ];
}

function pager({ items, offset, total, newer, older }, filter) {
  const shown = items.reduce((sum, row) => sum + row.selected, 0);
  const isPastFirstPage = newer || (total && !shown);
  return h("nav.pages", { "aria-label": "Pages" },
    h("span", shown > 0 && `${position(offset, shown, total)}, newest first`),
    pageLink("Newest", "jobs", isPastFirstPage && filter),
    pageLink("Newer", "jobs", newer && { ...filter, after: newer }),
    pageLink("Older", "jobs", older && { ...filter, before: older }));
}

/** Return the table whose rows are jobs and sweeps. */
function groupTable(rows, empty, filter, me) {
  const selection = asSelection(filter);
  const sweepCells = {
    Job: (row) => sweepLink(row, filter),
    State: ({ sweep }) => progressBar(sweep.counts),
    "Ran for": () => null,
    Cost: ({ sweep }) => dollars(sweep.cost),
    "Where, or why": ({ sweep }) => progressText(sweep.counts),
    Actions: ({ sweep }) => {
      const states = statesPresent(sweep.counts, filter);
      return bulkActions([inSweep(sweep, selection)], states, `sweep ${sweep.first_id}`);
    },
  };
  const columns = jobColumns(me).map(([title, ofJob, kind]) => {
    const ofSweep = sweepCells[title];
    return [title, (row) => (row.sweep && ofSweep ? ofSweep(row) : ofJob(row.job)), kind];
  });
  if (mayAct(me)) columns.unshift(tickColumn(rows));
  return stackedTable("Jobs", columns, rows, empty, ({ job, sweep }) => sweep?.first_id ?? job.id);
}

function sweepLink({ job, sweep, selected }, filter) {
  const total = totalOf(sweep.counts);
  const size = selected < total ? `${number(selected)} of ${number(total)}` : number(total);
  const name = h("bdi", sweep.name || sweep.first_id);
  return [
    link(name, `sweeps/${job.id}`, readFilter(filter, SWEEP_FIELDS)),
    h("small", `${size} jobs`),
  ];
}

/** Return for how long the job's last attempt has run. */
export function ranFor(job) {
  const attempt = job.attempts.at(-1);
  return elapsed(attempt?.started_at, attempt?.ended_at);
}

function whereOrWhy(job) {
  if (job.reason) return sentence(job.reason.message);
  return job.reused ? "Reused." : job.attempts.at(-1)?.instance_type;
}

function jobColumns(me) {
  const columns = [
    ["Job", jobLink, "name"],
    ["State", (job) => badge(job.state), "state"],
    ["User", (job) => job.user, "name.minor"],
    ["App", (job) => h("bdi", job.app), "name.minor"],
    ["Age", (job) => elapsed(job.submitted_at), "number.minor"],
    ["Ran for", ranFor, "number.minor"],
    ["Cost", (job) => dollars(job.cost), "number"],
    ["Where, or why", whereOrWhy, "wide"],
  ];
  if (me && mayAct(me)) columns.push(["Actions", (job) => jobActions(job, me), "actions"]);
  return columns;
}

/** Return a table of jobs, without actions. */
export const jobTable = (items, empty) => stackedTable("Jobs", jobColumns(), items, empty);
