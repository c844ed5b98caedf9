// The overview page: what is running, what waits and why, the costs, and what needs attention.
// It is redrawn every few seconds, so it makes no heavy request.

import { get, getEvery } from "./api.js";
import { budgetWarning, userTable } from "./budgets.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, dollars, number, words } from "./format.js";
import { jobTable } from "./jobs.js";
import {
  address, badge, choices, commandButton, link, meter, section, sentence, stackedTable, table, tile,
} from "./parts.js";
import { troubles, workerLink } from "./worker-state.js";

const SPANS = { "1h": 3600, "24h": 86400, "7d": 604800, "30d": 2592000 };
const JOBS_SHOWN = 5;
const TROUBLES_SHOWN = 6;

export function overview({ me, query }) {
  return me.role === "user" ? ownWork() : wholeLab(me, query);
}

async function wholeLab(me, query) {
  const last = Object.hasOwn(SPANS, query.last) ? query.last : "1h";
  const [summary, samples, pools, troubled, users, running] = await Promise.all([
    get("summary"),
    getEvery(15, "samples", { last }),
    get("pools"),
    get("workers", { troubled: true }),
    get("users"),
    get("jobs", { state: "running", order: "newest", limit: JOBS_SHOWN }),
  ]);
  const noneRuns = "Nothing runs. Send work with `dispatcher run` or `dispatcher submit`.";
  return [
    h("h1.unseen", "Overview"),
    labTiles(summary, troubled.items),
    attention([
      ...pools.items.flatMap(poolTroubles),
      ...users.items.flatMap(budgetTroubles),
      ...troubled.items.flatMap(workerTroubles),
    ]),
    section("Why work waits", reasonTable(summary.waiting)),
    overTime(summary, samples, last),
    latest("Running", running, "running", sentence(noneRuns)),
    section("Pools", poolTable(pools.items, me)),
    section("Users", userTable(users.items)),
  ];
}

async function ownWork() {
  const [counts, users, waiting, running] = await Promise.all([
    get("jobs/counts"),
    get("users"),
    get("jobs", { state: "queued", limit: JOBS_SHOWN }),
    get("jobs", { state: "running", order: "newest", limit: JOBS_SHOWN }),
  ]);
  const [user] = users.items;
  const stateTile = (name, state) =>
    tile(name, number(counts[state]), "of your jobs", address("jobs", { state }));
  return [
    h("h1.unseen", "Overview"),
    h("div.tiles",
      stateTile("Running", "running"),
      stateTile("Waiting", "queued"),
      stateTile("Succeeded", "succeeded"),
      stateTile("Failed", "failed"),
      costTodayTile(user.cost_today)),
    attention([budgetWarning(user), ...idleGpus(running.items)].filter(Boolean)),
    latest("Waiting", waiting, "queued", "None of your jobs waits."),
    latest("Running", running, "running", "None of your jobs runs."),
    section("Your account", userTable(users.items)),
  ];
}

function idleGpus(jobs) {
  return jobs
    .filter((job) => job.reason?.code === "gpu_idle")
    .map((job) => [link(job.id, `jobs/${job.id}`), ": ", sentence(job.reason.message)]);
}

function costTodayTile(amount) {
  const href = address("spending", { period: "today" });
  return tile("Cost today", dollars(amount), "since midnight UTC", href);
}

function labTiles(summary, troubled) {
  const [commonest] = summary.waiting;
  const why = commonest ? `mostly: ${words(commonest.code)}` : "nothing waits";
  const faulty = troubled.flatMap((worker) => worker.gpus).filter((gpu) => !gpu.healthy);
  const gpus = `${number(summary.busy_gpus)} busy, ${number(faulty.length)} faulty`;
  const busy = `${number(summary.busy_workers)} busy`;
  const cap = summary.max_hourly_cost;
  const capNote = cap == null ? "no cap is set" : `of at most ${dollars(cap)}`;
  return h("div.tiles",
    tile("Running", number(summary.running), "containers", address("jobs", { state: "running" })),
    tile("Waiting", number(summary.queued), why, address("jobs", { state: "queued" })),
    tile("Workers", number(summary.workers), busy, address("workers")),
    tile("GPUs", number(summary.gpus), gpus, address("available")),
    tile("Cost per hour", dollars(summary.hourly_cost), capNote),
    costTodayTile(summary.cost_today));
}

function reasonTable(waiting) {
  function example({ job, message }) {
    return [job && [link(job, `jobs/${job}`), ": "], sentence(message)];
  }
  const columns = [
    ["Reason", (each) => words(each.code), "name"],
    ["Waiting", (each) => number(each.count), "number"],
    ["For example", example, "prose"],
  ];
  return stackedTable("Waiting reasons", columns, waiting, "Nothing waits.", (each) => each.code);
}

function overTime(summary, samples, last) {
  const items = [...samples.items, { ...summary, at: Date.now() }];
  const history = { items, step: samples.step, span: SPANS[last] };
  const fleet = [["busy_workers", "busy"], ["workers", "workers"]];
  if (items.some((each) => each.gpus)) fleet.push(["gpus", "GPUs"]);
  const periods = Object.keys(SPANS).map((each) => [each, each]);
  return section("Over time",
    choices("Period", periods, last, (each) => address("", { last: each })),
    h("div.charts",
      chart("Queue", [["running", "running"], ["queued", "waiting"]], number, history),
      chart("Fleet", fleet, number, history),
      chart("Cost per hour", [["hourly_cost", "dollars"]], dollars, history)));
}

function latest(title, page, state, empty) {
  const all = page.next && h("nav.choices", link(`All ${number(page.total)}`, "jobs", { state }));
  return section(title, all, jobTable(page.items, empty));
}

function poolTroubles(pool) {
  const texts = [pool.reason?.message, ...pool.blocks.map((block) => block.message)];
  if (pool.network_suspect) texts.push("Most of its workers fell silent together.");
  if (pool.foreign_instances.length) {
    texts.push(`It has ${count(pool.foreign_instances.length, "instance")} of another store.`);
  }
  return texts.filter(Boolean).map((text) => [`Pool ${pool.name}: `, sentence(text)]);
}

function budgetTroubles(user) {
  const warning = budgetWarning(user);
  if (!warning) return [];
  return [[link(h("bdi", user.name), "spending", { user: user.name, by: "app" }), ": ", warning]];
}

function workerTroubles(worker) {
  return troubles(worker).map((text) => [workerLink(worker), ": ", text]);
}

/** Return the box of troubles. Its wrapper is always there, so that nothing below is rebuilt. */
function attention(all) {
  if (!all.length) return h("div");
  const items = (some) => h("ul", some.map((each) => h("li", each)));
  const rest = all.slice(TROUBLES_SHOWN);
  return h("div", h("section.attention",
    h("h2", "Needs attention"),
    items(all.slice(0, TROUBLES_SHOWN)),
    rest.length > 0 && h("details", h("summary", `${number(rest.length)} more`), items(rest))));
}

function poolTable(pools, me) {
  function name(pool) {
    return [link(pool.name, "workers", { pool: pool.name }), " ", pool.paused && badge("paused")];
  }
  function fill({ workers, max_workers }) {
    return meter(workers, max_workers, `${number(workers)} of ${number(max_workers)}`);
  }
  function button({ name, paused }) {
    if (paused) return commandButton("Resume", name, `pools/${name}/resume`);
    const asks = { question: `Pause pool ${name}?`, detail: "It starts no more work." };
    return commandButton("Pause", name, `pools/${name}/pause`, asks);
  }
  const columns = [
    ["Pool", name, "whole"],
    ["Driver", (pool) => pool.driver],
    ["Workers", fill],
    ["Per hour", (pool) => dollars(pool.hourly_cost), "number"],
  ];
  if (me.role === "admin") columns.push(["", button, "actions"]);
  return table("Pools", columns, pools, "There are no pools.");
}
