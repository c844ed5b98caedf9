// The page of one job: its state, attempts, logs, usage and files.

import { jobActions } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { dollars, elapsed, moment, size } from "./format.js";
import { checkpointSection, outputsSection } from "./job-files.js";
import { timeline } from "./job-timeline.js";
import { usageCharts } from "./job-usage.js";
import { logView } from "./log.js";
import { wayBack } from "./navigation.js";
import {
  address, backLink, badge, choices, descriptionList, link, nothing, section, sentence, table,
} from "./parts.js";

const STREAMS = ["stdout", "stderr"];
/** The table of attempts names their phases as the timeline does. */
const PHASE_NAMES = {
  prepare: "preparing",
  run: "running",
  upload: "uploading",
  vote: "voting",
  publish: "publishing",
};

/** Return the page. The query's `attempt` and `rank` choose whose logs and usage it shows. */
export async function job({ me, id, query }) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const [job, usage] = await Promise.all([get(path), get(`${path}/usage`)]);
  const checkpoint = await checkpointSection(job, me);
  const attempt = chooseAttempt(job, query);
  const series = usage.items.find((each) => each.attempt === attempt?.id);
  const back = wayBack();
  // Each part keeps its position even when it is empty, so that a refresh does not move the logs.
  return [
    back ? backLink("Back", back) : backLink("All jobs", { href: address("jobs") }),
    h("div.heading",
      h("h1", h("bdi", job.name || job.id)),
      badge(job.state),
      h("div.commands", jobActions(job, me))),
    h("div", job.reason && h(`p.reason.${job.state}`, sentence(job.reason.message))),
    h("div", job.reuse && h("p.reason", sentence(job.reuse.message))),
    descriptionList(facts(job)),
    h("div", parameters(job)),
    section("Attempts", timeline(job), attemptTable(job, me)),
    h("div", attempt && attemptChoices(job, attempt)),
    section("Logs", logs(job, attempt)),
    h("div", attempt?.started_at && section("Usage", usageCharts(attempt, series))),
    h("div", outputsSection(job, me)),
    h("div", checkpoint),
    h("details", h("summary", "Spec"), h("pre", JSON.stringify(job.spec, null, 2))),
  ];
}

/** Return the attempt that `dispatcher logs` shows: the last, or the last replica that agreed. */
function usualAttempt(job) {
  const hasWon = (each) => each.outcome === "succeeded" && !each.outvoted;
  const winner = job.spec.nodes > 1 ? null : job.attempts.findLast(hasWon);
  return winner ?? job.attempts.at(-1);
}

/** Return the attempt that the query names, or the usual: of a gang, the rank that ended it. */
function chooseAttempt(job, query) {
  const asked = job.attempts.find((each) => each.number === Number(query.attempt));
  const number = (asked ?? usualAttempt(job))?.number;
  const ranks = job.attempts.filter((each) => each.number === number);
  const named = ranks.find((each) => String(each.rank) === query.rank);
  return named ?? ranks.find((each) => each.ended_gang) ?? ranks[0];
}

function facts(job) {
  const labels = Object.entries(job.labels).map(([key, value]) => {
    const label = `${key}=${value}`;
    return [link(h("bdi", label), "jobs", { label }), " "];
  });
  return [
    ["Id", job.id],
    ["User", job.user],
    ["App", job.app && link(h("bdi", job.app), "jobs", { app: job.app })],
    ["Submission", link(job.submission, "jobs", { submission: job.submission })],
    ["Rerun of", job.rerun_of && link(job.rerun_of, `jobs/${job.rerun_of}`)],
    ["Submitted", moment(job.submitted_at)],
    ["Ended", moment(job.ended_at)],
    ["Cancelled by", job.cancelled_by],
    ["Priority", job.priority],
    ["Exit code", job.exit_code],
    ["Cost", dollars(job.cost)],
    ["Image", job.spec.image],
    ["Nodes", job.spec.nodes > 1 ? job.spec.nodes : null],
    ["Labels", labels.length ? labels : null],
  ];
}

function parameters(job) {
  const pairs = Object.entries(job.parameters ?? {});
  const toSweep = h("nav.choices", link("Its sweep", `sweeps/${job.id}`));
  return pairs.length > 0 && section("Parameters", toSweep, descriptionList(pairs));
}

function attemptTable(job, me) {
  function worker({ worker: id }) {
    return me.role === "user" ? id : link(id, `workers/${id}`);
  }
  function state({ outvoted, outcome, phase }) {
    return badge(outvoted ? "outvoted" : (outcome ?? PHASE_NAMES[phase] ?? phase));
  }
  function peakMemory({ usage, memory }) {
    return usage?.memory != null && `${size(usage.memory)} of ${size(memory)}`;
  }
  const isGang = job.spec.nodes > 1;
  const hasVariants = job.attempts.some((each) => each.variant !== "default");
  const hasMessages = job.attempts.some((each) => each.message);
  const columns = [
    ["No.", (each) => each.number, "number"],
    isGang && ["Rank", (each) => each.rank, "number"],
    ["State", state],
    ["Worker", worker, "whole"],
    ["Type", (each) => [each.instance_type, each.market === "spot" && ", spot"], "whole"],
    hasVariants && ["Variant", (each) => each.variant],
    ["Started", (each) => moment(each.started_at), "whole"],
    ["Ran for", (each) => elapsed(each.started_at, each.exited_at ?? each.ended_at), "number"],
    ["Peak memory", peakMemory, "number"],
    ["Exit code", (each) => each.exit_code, "number"],
    hasMessages && ["Message", (each) => sentence(each.message), "wide"],
  ];
  const empty = job.ended_at ? "It had none." : "It has had none yet.";
  return table("Attempts", columns.filter(Boolean), job.attempts, empty);
}

function attemptChoices(job, chosen) {
  if (job.attempts.length === 1) return null;
  const to = (attempt, rank) => address(`jobs/${job.id}`, { attempt, rank: rank?.toString() });
  const numbers = job.attempts
    .filter(({ rank }) => rank === chosen.rank)
    .map(({ number }) => [number, `attempt ${number}`]);
  const ranks = job.attempts
    .filter(({ number }) => number === chosen.number)
    .map(({ rank }) => [rank, `rank ${rank}`]);
  const keptRank = ranks.length > 1 ? chosen.rank : null;
  return h("div.attempt-choices",
    h("span.quiet", "Logs and usage of"),
    numbers.length > 1 && choices("Attempt", numbers, chosen.number, (n) => to(n, keptRank)),
    ranks.length > 1 && choices("Rank", ranks, chosen.rank, (rank) => to(chosen.number, rank)));
}

function logs(job, attempt) {
  if (attempt) {
    const views = STREAMS.map((stream) => logView(job.id, attempt.number, stream, attempt.rank));
    return h("div.pair.logs", views);
  }
  if (!job.ended_at) return nothing("There are none until it starts.");
  if (job.state === "cancelled") return nothing("There are none: it was cancelled before it ran.");
  return nothing("There are none: it ended without running.");
}
