// Draws a job's attempts on one time axis, with a lane for each attempt or each rank of a gang.

import { h } from "./dom.js";
import { duration, moment } from "./format.js";

const PHASES = ["queued", "preparing", "running", "uploading"];

const toSeconds = (time) => (time ? new Date(time) / 1000 : null);

/** Return the timeline, or null if the job has had no attempt. */
export function timeline(job) {
  if (!job.attempts.length) return null;
  const lanes = lanesOf(job);
  const spans = lanes.flatMap((lane) => lane.spans);
  const start = Math.min(...spans.map((span) => span.start));
  const end = Math.max(...spans.map((span) => span.end));
  const percent = (seconds) => `${((100 * seconds) / (end - start || 1)).toFixed(3)}%`;

  function bar(span) {
    const position = { x: percent(span.start - start), width: percent(span.end - span.start) };
    return h(`rect.phase-${span.phase}`, { ...position, y: 1, height: 14 },
      h("title", `${span.phase} for ${lengthOf(span)}, from ${moment(span.start * 1000)}`));
  }

  function row({ name, spans }) {
    const totals = totalsOf(spans);
    return h("div.lane",
      h("span", name),
      h("svg", { height: 16, role: "img", "aria-label": `${name}: ${totals}` }, spans.map(bar)),
      h("small", { "aria-hidden": "true" }, totals));
  }

  const legend = PHASES.map((phase) => h(`span.swatch.phase-${phase}`, phase));
  return h("figure.timeline", { "aria-label": "Timeline" },
    lanes.map(row),
    h("div.axis", h("small", moment(start * 1000)), h("small", `+${duration(end - start)}`)),
    h("figcaption", legend));
}

function lanesOf(job) {
  const now = toSeconds(job.ended_at) ?? Date.now() / 1000;
  const isGang = job.spec.nodes > 1;
  const lanes = new Map();
  for (const attempt of job.attempts) {
    const name = isGang ? `rank ${attempt.rank}` : `attempt ${attempt.number}`;
    const earlier = lanes.get(name) ?? [];
    lanes.set(name, [...earlier, ...spansOf(attempt, queuedSince(job, attempt), now)]);
  }
  if (job.state === "queued") {
    const lastEnd = Math.max(...job.attempts.map((each) => toSeconds(each.ended_at) ?? now));
    lanes.set("next", [{ phase: "queued", start: lastEnd, end: Math.max(lastEnd, now) }]);
  }
  return [...lanes].map(([name, spans]) => ({ name, spans }));
}

/** Return when the wait for an attempt began: at submission, or when an earlier attempt ended. */
function queuedSince(job, attempt) {
  const assigned = toSeconds(attempt.assigned_at);
  const ends = job.attempts
    .filter((each) => each.number < attempt.number && each.ended_at)
    .map((each) => toSeconds(each.ended_at))
    .filter((end) => end <= assigned);
  // A job that reuses a container may have been submitted after its attempt began.
  return Math.min(assigned, Math.max(toSeconds(job.submitted_at), ...ends));
}

/** Return the phases that the attempt has reached, each as {phase, start, end}. */
function spansOf(attempt, queuedAt, now) {
  const times = [attempt.assigned_at, attempt.started_at, attempt.exited_at].map(toSeconds);
  const starts = [queuedAt, ...times];
  const reached = PHASES
    .map((phase, index) => ({ phase, start: starts[index] }))
    .filter(({ start }) => start != null);
  const lastEnd = toSeconds(attempt.ended_at) ?? now;
  return reached.map(({ phase, start }, index) => {
    const end = reached[index + 1]?.start ?? lastEnd;
    return { phase, start, end: Math.max(start, end) };
  });
}

function lengthOf(...spans) {
  const seconds = spans.reduce((sum, span) => sum + span.end - span.start, 0);
  return seconds < 1 ? "<1s" : duration(seconds);
}

function totalsOf(spans) {
  const totals = [];
  for (const phase of PHASES) {
    const ofPhase = spans.filter((span) => span.phase === phase);
    if (ofPhase.length) totals.push(`${phase} ${lengthOf(...ofPhase)}`);
  }
  return totals.join(", ");
}
