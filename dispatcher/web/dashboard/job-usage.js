// Charts what an attempt has used over time, against what it asked for and was given.

import { BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, gridLines, heightOn } from "./chart.js";
import { h } from "./dom.js";
import { duration, percentage, size, twoDecimals } from "./format.js";
import { nothing } from "./parts.js";

/** Return a chart for each resource that was measured. `series` is the attempt's usage, if any. */
export function usageCharts(attempt, series) {
  const { asked } = attempt;
  const resources = [
    { field: "cpus", title: "CPUs", format: twoDecimals, asked: asked.cpus, given: attempt.cpus },
    { field: "throttled", title: "Time throttled", format: percentage, scale: 1 },
    { field: "memory", title: "Memory", format: size, asked: asked.memory, given: attempt.memory },
    { field: "disk", title: "Disk", format: size, asked: asked.disk },
    { field: "gpus", title: "GPUs busy", format: twoDecimals, asked: asked.gpus },
    { field: "gpu_memory", title: "GPU memory", format: size, asked: asked.gpu_memory },
  ];
  const measured = resources.filter(({ field }) => series?.[field].some((point) => point != null));
  if (measured.length) {
    const charts = measured.map((each) => chart(each, series[each.field], series.interval));
    return h("div.usage-charts", charts);
  }
  if (attempt.ended_at) return nothing("The attempt ended before its usage was charted.");
  return nothing("The first figures come a few seconds after the start.");
}

function chart(resource, points, interval) {
  const { title, format } = resource;
  const peak = Math.max(...points.filter((point) => point != null));
  const limits = limitsOf(resource);
  const leastTop = format === size ? 2 ** 20 : (resource.scale ?? 0.1);
  const top = Math.max(peak, leastTop, ...limits.map(({ value }) => value));
  const x = (index) => (LEFT + (index / points.length) * (RIGHT - LEFT)).toFixed(1);
  const y = (value) => heightOn(top, value).toFixed(1);
  const level = (value) => ({ x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });
  const keys = [{ name: "peak", kind: "used", value: peak }, ...limits].map((key) =>
    ({ kind: key.kind, text: `${key.name} ${format(key.value)}` }));
  const label = `${title}: ${keys.map(({ text }) => text).join(", ")}`;

  const times = [[0, "start"], [points.length / 2, "middle"], [points.length, "end"]];
  const ticks = times.map(([index, anchor]) =>
    h("text", { x: x(index), y: HEIGHT - 6, "text-anchor": anchor }, duration(index * interval)));
  // Each point holds for its whole interval, so the line is a staircase.
  const lines = measuredRuns(points).map((run) => {
    const steps = run.map((index) => `${x(index)},${y(points[index])}H${x(index + 1)}`);
    const line = `M${steps.join("L")}`;
    const area = `${line}V${BOTTOM}H${x(run[0])}Z`;
    return [h("path.area.used", { d: area }), h("path.line.used", { d: line })];
  });
  const width = (RIGHT - LEFT) / points.length;
  const readings = points.map((point, index) => point != null &&
    h("rect.hover", { x: x(index), y: TOP, width, height: BOTTOM - TOP },
      h("title", `${format(point)} at ${duration(index * interval)}`)));

  return h("figure.usage-chart",
    h("figcaption", h("strong", title), keys.map(({ kind, text }) => h(`span.key.${kind}`, text))),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
      gridLines(top, format), ticks, lines,
      limits.map(({ kind, value }) => h(`line.line.${kind}`, level(value))),
      readings));
}

/** Return the levels to mark. What was given is marked only if it differs from what was asked. */
function limitsOf({ asked, given }) {
  const limits = [];
  if (asked) limits.push({ name: "asked", kind: "asked", value: asked });
  if (given && given !== asked) limits.push({ name: "given", kind: "given", value: given });
  return limits;
}

/** Return the indexes of the measured points, in a list for each stretch that has no gap. */
function measuredRuns(points) {
  const runs = [];
  points.forEach((point, index) => {
    if (point == null) return;
    if (points[index - 1] == null) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}
