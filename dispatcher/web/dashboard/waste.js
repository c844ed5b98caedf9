// The usage report: what jobs were given against what they used, and what would have done.

import { h } from "./dom.js";
import { count, dollars, number, percentage, size, twoDecimals } from "./format.js";
import { nothing, table } from "./parts.js";

const MOST_ADVICE = 10;

export function wasteReport({ items, total, truncated, oversized }) {
  if (!items.length) return nothing("No attempt ended in this period.");
  const rows = [...items, { ...total, isTotal: true }];
  const keyOf = (row) => JSON.stringify([row.user, row.app, row.isTotal]);
  const notes = ["Wasted is the part of ended attempts' cost that paid for what they did not use."];
  if (truncated) notes.push(`These are the ${items.length} most wasteful rows. The total has all.`);
  if (total.unmeasured) {
    notes.push(`Not fully measured: ${count(total.unmeasured, "attempt")}.`);
  }
  const worst = oversized.slice(0, MOST_ADVICE);
  return [
    table("Waste", columns(total), rows, "", keyOf),
    h("p.footnote", notes.join(" ")),
    worst.length > 0 && h("ul.advice", worst.map((each) => h("li", advice(each)))),
  ];
}

function columns(total) {
  function resource(title, hoursField, useField) {
    return [
      [title, (row) => hours(row[hoursField]), "number"],
      ["Used", (row) => percent(row[useField]), "number"],
    ];
  }
  return [
    ["User", (row) => (row.isTotal ? h("strong", "Total") : h("bdi", row.user)), "name"],
    ["App", (row) => h("bdi", { title: row.app }, row.app), "name"],
    ["Wasted", (row) => (row.wasted == null ? "–" : h("strong", dollars(row.wasted))), "number"],
    ["Cost", (row) => dollars(row.cost), "number"],
    ["Attempts", (row) => number(row.attempts), "number"],
    ...resource("CPU-hours", "cpu_hours", "cpu_use"),
    ...resource("GiB-hours", "gib_hours", "memory_use"),
    ...(total.gpu_hours ? resource("GPU-hours", "gpu_hours", "gpu_use") : []),
    ["Asked", (row) => request(row.asked_cpus, row.asked_memory), "whole"],
    ["Would do", (row) => request(row.enough_cpus, row.enough_memory), "whole"],
  ];
}

const hours = (amount) => (amount && amount < 1 ? amount.toFixed(4) : number(amount));

const percent = (part) => (part == null ? "–" : percentage(part));

function request(cpus, memory) {
  const parts = [];
  if (cpus != null) parts.push(`${twoDecimals(cpus)} ${cpus === 1 ? "CPU" : "CPUs"}`);
  if (memory != null) parts.push(size(memory));
  return parts.join(", ");
}

function advice({ user, app, step, variant, resource, asked, most_used, enough, jobs }) {
  const amount = resource.includes("memory") ? size : twoDecimals;
  let work = [app, step].filter(Boolean).join(" ") || "a job with no app";
  if (variant !== "default") work += ` (${variant})`;
  const remedy = enough < asked ? `; ${amount(enough)} would do` : "";
  return [
    h("bdi", user), ": ", h("bdi", work),
    ` asks for ${resource}: ${amount(asked)}, and the most that any of ${count(jobs, "job")}`,
    ` used was ${amount(most_used)}${remedy}.`,
  ];
}
