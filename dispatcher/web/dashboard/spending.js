// The spending page: the figures of `dispatcher cost` and `dispatcher usage`, for any period.

import { dayChart } from "./chart.js";
import { h } from "./dom.js";
import { count, dollars, moment, number, percentage } from "./format.js";
import { address, choices, failure, link, nothing, section, table, tile } from "./parts.js";
import { forgetReports, report } from "./reports.js";
import { wasteReport } from "./waste.js";

const PERIODS = [
  ["today", "Today"],
  ["7d", "7 days"],
  ["30d", "30 days"],
  ["month", "This month"],
  ["last-month", "Last month"],
  ["year", "This year"],
];
const KEYS = { user: "User", app: "App", pool: "Pool", day: "Day", label: "Label" };
const FILTERS = ["user", "app", "pool", "label"];
const PARTS = { work: "Work", boot: "Boot", idle: "Idle", traffic: "Traffic" };
const MOST_ROWS = 200;
const MOST_WASTE_ROWS = 20;

addEventListener("hashchange", () => {
  if (!/^#\/?spending\b/.test(location.hash)) forgetReports();
});

export function spending({ me, query }) {
  const usual = me.role === "user" ? "app" : "user";
  const by = Object.hasOwn(KEYS, query.by) ? query.by : usual;
  const key = by === "label" && query.key ? `label:${query.key}` : by;
  const days = daysOf(query);
  const filter = Object.fromEntries(FILTERS.map((name) => [name, query[name]]));
  const scope = { since: days.since, until: days.until, ...filter };
  const daily = report("daily", me, "cost", { ...scope, by: "day" });
  let grouped = daily;
  if (by !== "day") grouped = report("rows", me, "cost", { ...scope, by: key, limit: MOST_ROWS });
  const usage = report("usage", me, "usage", { ...scope, limit: MOST_WASTE_ROWS });
  const heading = [
    h("div.heading.spending-heading",
      h("h1", me.role === "user" ? "Your spending" : "Spending"),
      status([daily, grouped, usage]),
      h("button", { type: "button", onclick: refresh }, "Refresh")),
    periodControls(query, days),
    h("div", activeFilters(query)),
  ];
  if (daily.error) return [heading, h("section", noReport(daily.error))];
  return [
    heading,
    // The reports are made at different moments, and the tiles should match the table.
    totals(grouped.value ?? daily.value),
    section("By day", whenLoaded(daily, chartByDay)),
    section("What was saved", h("div.tiles.savings", savings(daily.value, usage))),
    h("section.breakdown",
      h("h2", "Where it went"),
      groupControls(query, by),
      whenLoaded(grouped, (value) => costTable(value, key, query))),
    section("Waste", whenLoaded(usage, wasteReport)),
  ];
}

function refresh() {
  forgetReports();
  dispatchEvent(new Event("changed"));
}

/** Return the address of this page with some of its parameters changed. */
function changed(query, changes) {
  return address("spending", { ...query, ...changes });
}

/** Return the first and the last day that the address asks for, and its preset if it has one. */
function daysOf({ period, since, until }) {
  if (since || until) return { since, until };
  const now = new Date();
  const [year, month, day] = [now.getUTCFullYear(), now.getUTCMonth(), now.getUTCDate()];
  const date = (...parts) => new Date(Date.UTC(year, ...parts)).toISOString().slice(0, 10);
  const today = date(month, day);
  const presets = {
    "today": [today, today],
    "7d": [date(month, day - 6), today],
    "30d": [date(month, day - 29), today],
    "month": [date(month, 1), today],
    "last-month": [date(month - 1, 1), date(month, 0)],
    "year": [date(0, 1), today],
  };
  const preset = Object.hasOwn(presets, period) ? period : "month";
  const [first, last] = presets[preset];
  return { preset, since: first, until: last };
}

function status(reports) {
  let text = "";
  if (reports.some((each) => !each.value && !each.error)) text = "Loading…";
  else if (reports[0].value) {
    const { since, until } = reports[0].value;
    text = `From ${since} to ${until}, UTC. As of ${moment(reports[0].at)}.`;
  }
  return h("span.quiet", { role: "status" }, text);
}

const noReport = (error) => failure(`There is no report: ${error.message}`);

function whenLoaded({ value, error }, render) {
  if (error) return noReport(error);
  return value ? render(value) : h("p.nothing.loading", "Loading…");
}

/** Return a form that puts its fields, and `fixed`, into the address. */
function addressForm(query, fixed, ...fields) {
  function onsubmit(event) {
    event.preventDefault();
    const typed = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = changed(query, { ...fixed, ...Object.fromEntries(typed) });
  }
  return h("form", { onsubmit }, fields);
}

function periodControls(query, { preset, since, until }) {
  const addressOf = (period) => changed(query, { period, since: null, until: null });
  const field = (text, name, value) =>
    h("label", text, h("input", { type: "date", name, value, required: true }));
  return h("div.controls",
    choices("Period", PERIODS, preset, addressOf),
    addressForm(query, { period: null },
      field("From", "since", since),
      field("To", "until", until),
      h("button", "Show")));
}

function groupControls(query, by) {
  const addressOf = (each) => changed(query, { by: each, key: null });
  return h("div.controls",
    choices("Group by", Object.entries(KEYS), by, addressOf),
    by === "label" && addressForm(query, {},
      h("label", "Label's key", h("input", { name: "key", value: query.key, size: 12 })),
      h("button", "Group")));
}

function activeFilters(query) {
  const active = FILTERS.filter((name) => query[name]);
  if (!active.length) return null;
  return h("p.narrowed", active.map((name) => h("span",
    `Only the ${name} `,
    h("strong", h("bdi", query[name])),
    " ",
    h("a", { href: changed(query, { [name]: null }) }, `Show every ${name}`))));
}

function totals(costs) {
  const amount = (name) => (costs ? dollars(costs.total[name]) : "…");
  return h("div.tiles.totals",
    tile("Total", amount("total"), "in this period"),
    tile("Work", amount("work"), "jobs' shares of workers"),
    tile("Boot", amount("boot"), "before workers were ready"),
    tile("Idle", amount("idle"), "room that no job took"),
    tile("Traffic", amount("traffic"), "data that left a region"));
}

function savings(costs, usage) {
  function saving(name, amount, note, noteOnLoss) {
    if (amount == null) return tile(`${name} saved`, "…", note);
    if (amount < 0) return tile(`${name} lost`, dollars(-amount), noteOnLoss);
    return tile(`${name} saved`, dollars(amount), note);
  }
  const sized = usage.value?.total;
  const givenLess = sized && `${count(sized.right_sized, "attempt")} got less than was asked`;
  return [
    saving("Spot", costs?.spot_saving, "against on demand", "with the work that was interrupted"),
    saving("Reuse", costs?.reuse_saving, "what reused jobs would have cost"),
    saving("Right-sizing", sized?.saved, givenLess, "with the attempts that failed with less"),
  ];
}

function chartByDay(costs) {
  if (!costs.items.length) return nothing("Nothing was spent in this period.");
  const parts = Object.keys(PARTS).filter((name) => costs.total[name]);
  return dayChart("Cost by day", parts.map((name) => [name, name]), dollars, costs);
}

/** Return a row's name, as a link that narrows the page to that row. */
function keyCell(value, key, query) {
  const [kind] = key.split(":");
  if (value == null) return h("span.quiet", kind === "user" ? "nobody" : `no ${kind}`);
  const text = h("bdi", { title: value }, value);
  const by = kind === "user" ? "app" : "user";
  if (kind === "day") {
    return link(text, "spending", { ...query, period: null, since: value, until: value, by: null });
  }
  const wanted = kind === key ? value : `${query.key}=${value}`;
  return link(text, "spending", { ...query, [kind]: wanted, by, key: null });
}

function costTable(costs, key, query) {
  const total = { ...costs.total, isTotal: true };
  function name(row) {
    return row.isTotal ? h("strong", "Total") : keyCell(row[key], key, query);
  }
  function share(row) {
    const part = total.total ? row.total / total.total : 0;
    const bar = h("progress", { value: part, "aria-hidden": "true" });
    return !row.isTotal && h("span.meter", bar, percentage(part));
  }
  const columns = [
    [KEYS[key] ?? h("bdi", query.key), name, "name"],
    ["Total", (row) => h("strong", dollars(row.total)), "number"],
    ...Object.entries(PARTS).map(([part, title]) => [title, (row) => dollars(row[part]), "number"]),
    ["Share", share, "share"],
  ];
  const rows = costs.items.length ? [...costs.items, total] : [];
  const keyOf = (row) => JSON.stringify([key, row[key], row.isTotal]);
  return [
    table("Costs", columns, rows, "Nothing was spent in this period.", keyOf),
    h("p.footnote", footnotes(costs, key).join(" ")),
  ];
}

function footnotes(costs, key) {
  const found = [];
  if (costs.truncated) {
    found.push(`These are the ${number(costs.items.length)} costliest rows. The total has all.`);
  }
  if (key === "label") found.push("A job is in the row of each of its labels, and counts once.");
  if (costs.items.some((row) => row[key] == null)) {
    found.push(key === "user"
      ? "No user is charged for the boot and idle time of lab machines or of kept workers."
      : "Boot and idle time belong to no job, so they have no app and no label.");
  }
  return found;
}
