// The page of one worker, present or gone: its state, its jobs, its GPUs and its commands.

import { get, getEvery } from "./api.js";
import { h } from "./dom.js";
import { dollars, elapsed, moment, number, size } from "./format.js";
import { jobTable } from "./jobs.js";
import { address, backLink, descriptionList, link, nothing, section } from "./parts.js";
import {
  allButtons, cpuMeter, gpuTable, memoryMeter, notes, stateBadges, troubles, typeName,
} from "./worker-state.js";

const JOBS_SHOWN = 50;

export async function worker({ me, id }) {
  const found = await get(`workers/${encodeURIComponent(id)}`);
  const isGone = found.state === "gone";
  const jobs = await jobsOf(found);
  const everyJob = link("All that have run here", "jobs", { worker: found.id });
  return [
    backLink("All workers", { href: address("workers") }),
    h("div.heading",
      h("h1", `Worker ${found.id}`),
      stateBadges(found),
      me.role === "admin" && h("div.commands", allButtons(found))),
    h("div", remarks(found)),
    descriptionList(facts(found)),
    section(isGone ? "Its last jobs" : "Its jobs",
      h("nav.choices", everyJob),
      jobTable(jobs.items, isGone ? "No job that is still kept ran here." : "No job runs here."),
      jobs.next && nothing(`These are the newest ${jobs.items.length} of ${number(jobs.total)}.`)),
    !isGone && found.gpus.length > 0 && section("Its GPUs", gpuTable([found])),
    found.console && section("Console", h("pre.log", { tabindex: 0 }, found.console)),
  ];
}

/** Fetch the jobs that run on the worker, or if it is gone the last that did. */
function jobsOf({ id, state }) {
  const query = { worker: id, order: "newest", limit: JOBS_SHOWN };
  // Searching finished jobs takes longer, and they change little.
  if (state === "gone") return getEvery(30, "jobs", query);
  return get("jobs", { ...query, state: "running", still_on_worker: true });
}

function remarks(found) {
  const faults = troubles(found);
  const all = [...faults, ...notes(found)];
  if (!all.length) return null;
  const box = faults.length ? "section.attention" : "section.remarks";
  return h(box, { "aria-label": "State" }, h("ul", all.map((text) => h("li", text))));
}

/** Return the names and values of what is known. A worker that is gone has no load or price. */
function facts(found) {
  const present = [
    ["CPUs given to jobs", cpuMeter(found)],
    ["Memory given to jobs", memoryMeter(found)],
    ["Per hour", dollars(found.price)],
    ["Cost so far", dollars(found.cost)],
    ["Age", elapsed(found.launched_at)],
  ];
  const past = [
    ["CPUs", number(found.cpus)],
    ["Memory", size(found.memory)],
    ["Cost", dollars(found.cost)],
    ["Lasted", elapsed(found.launched_at, found.gone_at)],
  ];
  return [
    ["Pool", link(found.pool, "workers", { pool: found.pool })],
    ["Type", typeName(found)],
    ...(found.gone_at ? past : present),
    ["Launched", moment(found.launched_at)],
    ["Ready", moment(found.ready_at)],
    ["Gone", moment(found.gone_at)],
    ["Zone", found.zone],
    ["Instance", found.instance],
    ["Address", found.address],
    ["Image", found.image],
    ["Disk", found.disk ? size(found.disk) : null],
    ["CPU model", found.cpu_model],
    ["Engines", found.engines?.join(", ")],
    ["CUDA", found.cuda],
    ["GPU driver", found.driver_version],
  ];
}
