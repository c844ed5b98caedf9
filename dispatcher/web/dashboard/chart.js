// Charts: lines for a few series over time, and stacked bars for amounts by day.

import { h } from "./dom.js";
import { moment } from "./format.js";

export const [WIDTH, HEIGHT] = [420, 150];
export const [LEFT, RIGHT, TOP, BOTTOM] = [62, 412, 10, 126];
const LEAST_STEPS = 10;
const GAP_STEPS = 3;
const DAY = 86400;
/** A chart of fewer days leaves room for this many, so that its bars stay narrow. */
const LEAST_DAYS = 7;

/**
 * Return a chart of the samples, whose lines have gaps where there are none.
 * Each of `series` is [field of a sample, name to show].
 */
export function chart(title, series, format, { items, step, span: asked }) {
  const end = Date.now();
  const age = (time) => (end - new Date(time)) / 1000;
  // If the history is shorter than the span asked for, stretch it to fill the chart.
  const span = Math.min(asked, Math.max(LEAST_STEPS * step, age(items[0].at)));
  const peak = Math.max(0, ...items.flatMap((item) => series.map(([field]) => item[field])));
  const top = roundUp(peak);
  const x = (time) => Math.max(LEFT, RIGHT - (age(time) / span) * (RIGHT - LEFT));
  const y = (value) => heightOn(top, value);

  function timeLabel(anchor, part) {
    const time = end - (1 - part) * span * 1000;
    const place = { x: LEFT + part * (RIGHT - LEFT), y: HEIGHT - 6, "text-anchor": anchor };
    return h("text", place, tick(time, span));
  }

  function line(run, field) {
    const points = run.map((item) => `${x(item.at).toFixed(1)},${y(item[field]).toFixed(1)}`);
    const path = `M${points.join("L")}h0`;
    const area = `${path}V${BOTTOM}H${x(run[0].at)}Z`;
    return [h("path.area", { d: area }), h("path.line", { d: path })];
  }

  function tooltip(item) {
    const width = Math.max(2, (step / span) * (RIGHT - LEFT));
    return h("rect.hover", { x: x(item.at) - width / 2, y: TOP, width, height: BOTTOM - TOP },
      h("title", `${moment(item.at)}\n${reading(item, series, format)}`));
  }

  const runs = unbrokenRuns(items, step);
  const now = reading(items.at(-1), series, format);
  const label = `${title}. Now: ${now}. Highest: ${format(peak)}.`;
  return h("figure",
    h("figcaption",
      h("strong", title),
      series.map(([, name], n) => h(`span.key.series-${n}`, name))),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
      gridLines(top, format),
      timeLabel("start", 0), timeLabel("middle", 0.5), timeLabel("end", 1),
      series.map(([field], n) => h(`g.series-${n}`, runs.map((run) => line(run, field)))),
      items.map(tooltip)));
}

/**
 * Return a chart with a stacked bar for each day from `since` to `until`.
 * Each of `items` has a `day` and a `total`, and each of `series` is [field, name to show].
 * The class `part-FIELD` gives a series its colour.
 */
export function dayChart(title, series, format, { items, since, until }) {
  const position = (day) => (new Date(day) - new Date(since)) / 1000 / DAY;
  const days = position(until) + 1;
  // Horizontal places are percentages, so that the chart fills any width and its text keeps its
  // size.
  const percent = (place) => `${((100 * place) / Math.max(days, LEAST_DAYS)).toFixed(3)}%`;
  const highest = items.reduce((most, item) => (item.total > most.total ? item : most));
  const top = roundUp(highest.total);
  const y = (value) => heightOn(top, value);

  function dayLabel(place, anchor) {
    const date = new Date(new Date(since).getTime() + Math.floor(place) * DAY * 1000);
    const text = date.toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });
    return h("text", { x: percent(place), y: HEIGHT - 6, "text-anchor": anchor }, text);
  }

  function bar(item) {
    const place = position(item.day);
    const column = { x: percent(place + 0.12), width: percent(0.76) };
    let sum = 0;
    const parts = series.map(([field]) => {
      const height = y(0) - y(item[field]);
      sum += item[field];
      return h(`rect.bar.part-${field}`, { ...column, y: y(sum), height });
    });
    const whole = { x: percent(place), width: percent(1), y: TOP, height: BOTTOM - TOP };
    const text = `${item.day}: ${format(item.total)}\n${reading(item, series, format)}`;
    return h("g", parts, h("rect.hover", whole, h("title", text)));
  }

  const labelled = new Set([0, days > 2 ? Math.floor((days - 1) / 2) : 0, days - 1]);
  const peak = `${format(highest.total)} on ${highest.day}`;
  const label = `${title}, from ${since} to ${until}. Highest: ${peak}.`;
  return h("figure.days",
    h("figcaption", series.map(([field, name]) => h(`span.swatch.part-${field}`, name))),
    h("svg", { height: HEIGHT, role: "img", "aria-label": label },
      gridLines(top, format, 0, "100%"),
      [...labelled].map((place) => dayLabel(place + 0.5, "middle")),
      items.map(bar)));
}

/** Return the y coordinate of a value, on an axis that ends at `top`. */
export const heightOn = (top, value) => BOTTOM - (value / top) * (BOTTOM - TOP);

/** Return the labelled lines at the bottom, the middle and the top of an axis. */
export function gridLines(top, format, left = LEFT, right = RIGHT) {
  return [0, top / 2, top].map((value) => {
    const y = heightOn(top, value);
    const label = format(value).replace(/\.00$/, "");
    return h("g.grid",
      h("line", { x1: left, x2: right, y1: y, y2: y }),
      h("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label));
  });
}

function reading(item, series, format) {
  return series.map(([field, name]) => `${name} ${format(item[field])}`).join(", ");
}

/** Return a round number for the top of an axis, whose half is round too. */
function roundUp(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak || 2));
  return unit * ([2, 4, 6, 8].find((times) => times * unit >= peak) ?? 10);
}

/** Split the samples wherever several in a row are missing. */
function unbrokenRuns(items, step) {
  const runs = [];
  let previous = -Infinity;
  for (const item of items) {
    const at = new Date(item.at) / 1000;
    if (at - previous > GAP_STEPS * step) runs.push([]);
    runs.at(-1).push(item);
    previous = at;
  }
  return runs;
}

function tick(time, span) {
  const date = new Date(time);
  if (span > 3 * DAY) return date.toLocaleString([], { month: "short", day: "numeric" });
  if (span > DAY) return date.toLocaleString([], { weekday: "short", hour: "numeric" });
  return date.toLocaleString([], { timeStyle: "short" });
}
