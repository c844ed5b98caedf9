// The page of one sweep: its progress, and a table of its jobs that the daemon sorts and pages.

import { jobActions, mayAct } from "./actions.js";
import { h } from "./dom.js";
import { asSelection, filterForm, readFilter, stateChoices, totalOf } from "./filters.js";
import { count, dollars, moment } from "./format.js";
import { PAGE_SIZE, SWEEP_FIELDS, ranFor } from "./jobs.js";
import { getPaced } from "./paced.js";
import {
  address, backLink, badge, descriptionList, failure, link, pageLink, position, table,
} from "./parts.js";
import { progressBar, progressText } from "./progress.js";
import { actionBar, inSweep, tickColumn } from "./ticks.js";

/** Return the page of the sweep that the job `id` is part of. */
export async function sweep({ me, id, query }) {
  const here = `sweeps/${id}`;
  const filter = readFilter(query, SWEEP_FIELDS);
  const selection = asSelection(filter);
  const sorting = { sort: query.sort, order: query.order };
  const offset = Number(query.offset) || 0;
  const form = filterForm(here, SWEEP_FIELDS, filter, sorting);
  const back = backLink("All jobs", { href: address("jobs") });
  const path = `jobs/${encodeURIComponent(id)}/sweep`;
  let page;
  try {
    page = await getPaced(path, { ...selection, ...sorting, offset, limit: PAGE_SIZE });
  } catch (refusal) {
    if (refusal.status !== 422) throw refusal;
    return [back, h("h1", "Sweep"), h("div"), form, failure(refusal.message)];
  }
  const rows = page.items.map((job) => ({ job, selected: 1 }));
  const empty = page.total ? "This page is past the last job." : "No job matches.";
  return [
    back,
    h("h1", h("bdi", page.sweep.name || `Sweep ${page.sweep.first_id}`)),
    summary(page.sweep),
    form,
    stateChoices(here, { ...filter, ...sorting }, page.counts),
    h("section.sweep-table",
      mayAct(me) && actionBar(rows, inSweep(page.sweep, selection), page),
      sweepTable(rows, empty, me, { here, filter, ...sorting })),
    pager(here, { ...filter, ...sorting }, offset, rows.length, page.total),
  ];
}

function summary(sweep) {
  const facts = {
    Sweep: count(totalOf(sweep.counts), "job"),
    Cost: dollars(sweep.cost),
    User: sweep.user,
    App: sweep.app && link(h("bdi", sweep.app), "jobs", { app: sweep.app }),
    Submission: link(sweep.submission, "jobs", { submission: sweep.submission }),
    Submitted: moment(sweep.submitted_at),
  };
  return h("div.sweep-summary",
    progressBar(sweep.counts),
    h("p", progressText(sweep.counts)),
    descriptionList(Object.entries(facts)));
}

function sweepTable(rows, empty, me, view) {
  const jobLink = (job, text) => link(h("bdi", text), `jobs/${job.id}`);
  const parameters = parameterNames(rows, view.sort).map((name) => {
    const valueOf = (job) => (Object.hasOwn(job.parameters, name) ? job.parameters[name] : null);
    const cell = (job) => h("bdi", { title: valueOf(job) }, valueOf(job));
    return [`parameter:${name}`, name, cell, "name"];
  });
  const sortable = [
    ["index", "Index", (job) => jobLink(job, job.parameters.index), "index"],
    ["name", "Job", (job) => jobLink(job, job.name || job.id), "name.minor"],
    ...parameters,
    ["state", "State", stateCell, "state"],
    ["runtime", "Ran for", ranFor, "number"],
    ["cost", "Cost", (job) => dollars(job.cost), "number"],
  ];
  const columns = sortable.map(([key, title, ofJob, kind]) =>
    [sortLink(key, title, view), ({ job }) => ofJob(job), kind]);
  if (mayAct(me)) {
    columns.unshift(tickColumn(rows));
    columns.push(["Actions", ({ job }) => jobActions(job, me), "actions"]);
  }
  const built = table("The sweep's jobs", columns, rows, empty, ({ job }) => job.id);
  const sorted = built.querySelector("th:has([aria-current])");
  sorted?.setAttribute("aria-sort", view.order ?? "ascending");
  return built;
}

function stateCell(job) {
  const exitCode = job.exit_code ? h("small", ` exit ${job.exit_code}`) : null;
  return h("span", { title: job.reason?.message.replaceAll("`", "") }, badge(job.state), exitCode);
}

/** Return the names of the rows' parameters, and of the one that they are sorted by. */
function parameterNames(rows, sort) {
  const names = new Set(rows.flatMap(({ job }) => Object.keys(job.parameters)));
  if (sort?.startsWith("parameter:")) names.add(sort.slice("parameter:".length));
  names.delete("index");
  return [...names];
}

function sortLink(key, title, { here, filter, sort = "index", order = "ascending" }) {
  const isSorted = key === sort;
  const next = isSorted && order === "ascending" ? "descending" : null;
  const href = address(here, { ...filter, sort: key, order: next });
  return h("a.sort", { href, "aria-current": isSorted && "true" }, h("bdi", title));
}

function pager(here, query, offset, shown, total) {
  const at = (offset) => ({ ...query, offset });
  const last = Math.max(0, Math.floor((total - 1) / PAGE_SIZE) * PAGE_SIZE);
  const previous = Math.min(last, Math.max(0, offset - PAGE_SIZE));
  return h("nav.pages", { "aria-label": "Pages" },
    h("span", shown > 0 && position(offset, shown, total)),
    pageLink("First", here, offset > 0 && at(0)),
    pageLink("Previous", here, offset > 0 && at(previous)),
    pageLink("Next", here, offset + shown < total && at(offset + PAGE_SIZE)),
    pageLink("Last", here, offset < last && at(last)));
}
