// The page of what is free now and what can be launched, in the pools that the user may use.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, dollars, number, words } from "./format.js";
import { address, choices, section, table, tile } from "./parts.js";
import { typeName } from "./worker-state.js";

/** Of a longer list of instance types, only the cheapest of each kind are shown at first. */
const MOST_TYPES = 20;

export async function available({ query }) {
  const { free, launchable } = await get("available");
  const sum = (field) => free.reduce((total, each) => total + each[field], 0);
  const most = (field) => Math.max(0, ...free.map((each) => each.largest[field]));
  const onOne = (amount) => `at most ${amount} on one worker`;
  return [
    h("h1", "Free GPUs and room"),
    h("div.tiles",
      tile("Free GPUs", number(sum("gpus")), onOne(number(most("gpus")))),
      tile("Free CPUs", number(sum("cpus")), onOne(number(most("cpus")))),
      tile("Free memory", gibibytes(sum("memory")), onOne(gibibytes(most("memory"))))),
    section("Free now", freeTable(free)),
    launchable.length > 0 && typeSection(launchable, query.types === "all"),
  ];
}

/** Format a size, rounded down so that a job which asks for what is shown fits. */
function gibibytes(bytes) {
  return `${number(Math.floor((bytes * 10) / 2 ** 30) / 10)} GiB`;
}

function poolCell({ pool, only_apps }) {
  return [pool, only_apps.length > 0 && h("small", ` only for ${only_apps.join(", ")}`)];
}

function gpuCell({ gpus, gpu_model, gpu_memory }) {
  if (!gpu_model) return null;
  const memory = gpu_memory ? ` (${gibibytes(gpu_memory)})` : "";
  return `${number(gpus)} × ${gpu_model}${memory}`;
}

const AMOUNTS = [
  ["GPUs", gpuCell, "whole"],
  ["CPUs", (each) => number(each.cpus), "number"],
  ["Memory", (each) => gibibytes(each.memory), "number"],
];

function freeTable(free) {
  function largest({ largest, gpu_model }) {
    const parts = [count(largest.cpus, "CPU"), gibibytes(largest.memory)];
    if (gpu_model) parts.unshift(count(largest.gpus, "GPU"));
    return parts.join(", ");
  }
  const columns = [["Pool", poolCell], ...AMOUNTS, ["Most on one worker", largest, "number"]];
  const keyOf = (each) => [each.pool, each.gpu_model, each.gpu_memory].join();
  return table("Free now", columns, free, "No worker that you may use has room now.", keyOf);
}

/** Return each pool's cheapest type with each GPU model, one that is not blocked if any. */
function cheapestOfEachKind(types) {
  const isBlocked = (each) => Number(Boolean(each.blocked));
  const ranked = types.toSorted((a, b) => isBlocked(a) - isBlocked(b) || a.price - b.price);
  const best = new Map();
  for (const each of ranked) {
    const kind = [each.pool, each.gpu_model, each.spot].join();
    if (!best.has(kind)) best.set(kind, each);
  }
  return [...best.values()];
}

function typeSection(types, showsAll) {
  const isLong = types.length > MOST_TYPES;
  const shown = isLong && !showsAll ? cheapestOfEachKind(types) : types;
  const views = [["", "Cheapest"], ["all", `All ${number(types.length)}`]];
  const addressOf = (view) => address("available", { types: view });
  function now({ blocked }) {
    return blocked ? h("span.badge.odd", `no: ${words(blocked)}`) : h("span.badge.good", "yes");
  }
  const columns = [
    ["Pool", poolCell],
    ["Type", typeName, "whole"],
    ...AMOUNTS,
    ["Per hour", (each) => dollars(each.price), "number"],
    ["Now", now],
  ];
  const rows = shown.toSorted((a, b) => a.pool.localeCompare(b.pool));
  return section("Can be launched",
    isLong && choices("Types", views, showsAll ? "all" : "", addressOf),
    table("Can be launched", columns, rows, "", (each) => `${each.pool} ${typeName(each)}`));
}
