// The list of workers: the load and the health of each worker and its GPUs.

import { get } from "./api.js";
import { h } from "./dom.js";
import { dollars, elapsed, number } from "./format.js";
import { link, pageLink, position, section, stackedTable } from "./parts.js";
import {
  cpuMeter, gpuTable, memoryMeter, modeButtons, notes, stateBadges, troubles, typeName, workerLink,
} from "./worker-state.js";

const PAGE = 100;

export async function workers({ me, query }) {
  const { pool } = query;
  const all = (await get("workers")).items.filter((each) => !pool || each.pool === pool);
  const ordered = [
    ...all.filter((each) => troubles(each).length),
    ...all.filter((each) => !troubles(each).length),
  ];
  // The fleet may have shrunk since the address was made.
  const asked = Math.max(0, Number(query.from) || 0);
  const first = asked < all.length ? asked : 0;
  const shown = ordered.slice(first, first + PAGE);
  const where = position(first, shown.length, all.length, "worker");
  return [
    h("div.heading",
      h("h1", pool ? `Workers of ${pool}` : "Workers"),
      pool && link("All workers", "workers")),
    h("section", workerTable(shown, me)),
    all.length > PAGE && h("nav.pages", { "aria-label": "Pages" },
      h("span", `${where}, those in trouble first`),
      pageLink("Previous", "workers", first > 0 && { pool, from: Math.max(0, first - PAGE) }),
      pageLink("Next", "workers", first + PAGE < all.length && { pool, from: first + PAGE })),
    shown.some((each) => each.gpus.length) && section("Their GPUs", gpuTable(shown)),
  ];
}

function jobsLink({ id, running }) {
  return running ? link(number(running), `workers/${id}`) : "0";
}

function workerTable(shown, me) {
  const remarks = (each) => [...troubles(each), ...notes(each)].map((text) => [text, " "]);
  const columns = [
    ["Worker", workerLink, "name"],
    ["State", stateBadges, "whole"],
    ["Pool", (each) => each.pool, "whole.minor"],
    ["Type", typeName, "whole.minor"],
    ["Jobs", jobsLink, "number.minor"],
    ["CPUs", cpuMeter, "load.minor"],
    ["Memory", memoryMeter, "load.minor"],
    ["Per hour", (each) => dollars(each.price), "number.minor"],
    ["Age", (each) => elapsed(each.launched_at), "number.minor"],
    ["Notes", remarks, "prose"],
  ];
  if (me.role === "admin") columns.push(["", modeButtons, "actions"]);
  const empty = "There are no workers. They are launched when a job needs one.";
  return stackedTable("Workers", columns, shown, empty);
}
