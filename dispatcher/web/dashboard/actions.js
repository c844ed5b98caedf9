// Cancels, requeues, reprioritises and reruns jobs: one job, or all those of some selections.
// A selection is the query that picks jobs in the API, such as {name: "fit-*", state: "failed"}.

import { call, get } from "./api.js";
import { confirmation } from "./confirm.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { refresh } from "./paced.js";
import { announce, link, reportFailure } from "./parts.js";

const LONGEST_ACTION = 300000;
const HIGHEST_PRIORITY = 1000000;
const NONE_ON_WORKER = "None of these jobs is on that worker now.";
const ONLY_ON_WORKER = "Only the jobs that are on that worker now are counted.";

/**
 * Each action applies to jobs in its `states`. `run` changes a selection's jobs and returns how
 * many it changed, and `missed` says why it may have left some. One that `stops` jobs spares
 * those that have left the worker that a selection names.
 */
const CANCEL = {
  label: "Cancel",
  states: ["queued", "running"],
  stops: true,
  question: (jobs) => `Cancel ${jobs}?`,
  yes: "Yes, cancel",
  run: async (selection) => (await send("POST", "jobs/cancel", selection)).cancelled,
  done: (jobs) => `Cancelled ${jobs}.`,
  missed: (jobs) => `Too late to cancel ${jobs}: the work had already ended.`,
};

const REQUEUE = {
  label: "Requeue",
  states: ["running"],
  stops: true,
  question: (jobs) => `Requeue ${jobs}?`,
  fields: () => h("p", "A job is stopped, and starts again from its checkpoint if it has one."),
  yes: "Yes, requeue",
  run: async (selection) => (await send("POST", "jobs/requeue", selection)).requeued,
  done: (jobs) => `Requeued ${jobs}.`,
  missed: (jobs) => `Did not requeue ${jobs}: interactive, or no longer running.`,
};

const PRIORITY = {
  label: "Priority",
  states: ["queued"],
  question: (jobs) => `Set the priority of ${jobs}?`,
  fields: priorityField,
  yes: "Set priority",
  async run(selection, { priority }) {
    const reply = await send("PATCH", "jobs", selection, { priority: Number(priority) });
    return reply.changed;
  },
  done: (jobs, { priority }) => `Set the priority of ${jobs} to ${Number(priority)}.`,
  missed: (jobs) => `Too late to set the priority of ${jobs}: no longer queued.`,
};

const RERUN = {
  label: "Rerun",
  states: ["succeeded", "failed", "cancelled"],
  question: (jobs) => `Rerun ${jobs}?`,
  fields: resumeField,
  yes: "Yes, rerun",
  run: async (selection, answer) => (await rerun(selection, answer)).length,
  done: (jobs) => `Submitted ${jobs} again.`,
  missed: (jobs) => `Did not rerun ${jobs}: no longer selected.`,
};

const ACTIONS = [PRIORITY, REQUEUE, CANCEL, RERUN];

async function send(method, path, query, body) {
  const reply = await call(method, path, query, AbortSignal.timeout(LONGEST_ACTION), body);
  return reply.json();
}

/** Rerun the selection's jobs, and return the new jobs' ids. */
async function rerun(selection, { resume }) {
  const reply = await send("POST", "jobs/rerun", { ...selection, resume: Boolean(resume) });
  return reply.ids;
}

function priorityField(job) {
  const limits = { min: 0, max: HIGHEST_PRIORITY, step: 1, required: true };
  return [
    h("label", "Priority",
      h("input", { name: "priority", type: "number", value: job?.priority ?? 100, ...limits })),
    h("p.quiet", "Higher goes first among a user's jobs, and 0 holds a job in the queue."),
  ];
}

function resumeField(job) {
  if (job?.spec && !job.spec.checkpoint) return null;
  const box = h("input", { name: "resume", type: "checkbox" });
  return h("label", box, "Resume from the last checkpoint");
}

/** Return whether this user may change the jobs that they see. */
export const mayAct = (me) => me.role !== "viewer";

/** Return the buttons for what this user may do to the job in its present state. */
export function jobActions(job, me) {
  const offered = ACTIONS.filter(({ states }) => mayAct(me) && states.includes(job.state));
  return h("span.job-actions",
    offered.map((action) => button(action, job.id, () => actOnJob(action, job))));
}

/**
 * Return the buttons that act on all jobs of the `selections`, which must not overlap and must be
 * oldest first. `states` are those that the jobs have, and `subject` names them for screen readers.
 */
export function bulkActions(selections, states, subject) {
  const offered = ACTIONS.filter((action) => action.states.some((each) => states.includes(each)));
  return h("span.job-actions",
    offered.map((action) => button(action, subject, () => actOnSelections(action, selections))));
}

let isBusy = false;

function button(action, subject, act) {
  async function onclick() {
    if (isBusy) return announce("The last action is still under way.");
    isBusy = true;
    await reportFailure(act);
    isBusy = false;
    refresh();
  }
  // The key keeps a focused button from coming to mean another action when the state changes.
  const label = `${action.label} ${subject}`;
  const attributes = { type: "button", "data-key": action.label, "aria-label": label, onclick };
  return h("button", attributes, action.label);
}

async function actOnJob(action, job) {
  const subject = `job ${job.id}`;
  const name = job.name && h("p", h("bdi", job.name));
  const fields = action.fields?.(job);
  const answer = await confirmation(action.question(subject), action.yes, name, fields);
  if (!answer) return;
  if (action === RERUN) {
    const [id] = await rerun({ id: job.id }, answer);
    if (id) return announce([`Submitted ${subject} again, as `, link(id, `jobs/${id}`), "."]);
  } else if (await action.run({ id: job.id }, answer)) {
    return announce(action.done(subject, answer));
  }
  announce(action.missed(subject), { isError: true });
}

async function actOnSelections(action, selections, note) {
  const counted = await Promise.all(selections.map((each) => countAndPin(action, each)));
  const parts = counted.filter(Boolean);
  const inState = (state) => parts.reduce((sum, { counts }) => sum + counts[state], 0);
  const total = parts.reduce((sum, { selection }) => sum + selection.at_most, 0);
  const isByWorker = action.stops && selections.some((each) => each.worker);
  if (!total) {
    const why = isByWorker ? NONE_ON_WORKER : action.missed("these jobs");
    return announce(why, { isError: true });
  }

  const byState = action.states.filter(inState).map((each) => `${number(inState(each))} ${each}`);
  const answer = await confirmation(action.question(count(total, "job")), action.yes,
    note && h("p.error", note), h("p", `${byState.join(", ")}.`),
    isByWorker && h("p", ONLY_ON_WORKER), action.fields?.());
  if (!answer) return;

  announce(`Working on ${count(total, "job")}…`);
  let changed = 0;
  const done = () => action.done(count(changed, "job"), answer);
  for (const [position, { selection }] of parts.entries()) {
    try {
      changed += await action.run(selection, answer);
    } catch (refusal) {
      const soFar = changed ? `${done()} ` : "";
      if (refusal.code === "more_than_expected") {
        announce(soFar);
        const left = parts.slice(position).map((part) => part.selection);
        const why = `${soFar}More jobs match than were counted, so here is the new count.`;
        return actOnSelections(action, left, why);
      }
      return announce(`${soFar}Not done: ${refusal.message}`, { isError: true });
    }
  }
  const said = [];
  if (changed) said.push(done());
  if (changed < total) said.push(action.missed(count(total - changed, "job")));
  announce(said.join(" "), { isError: !changed });
}

/**
 * Count the selection's jobs that the action applies to, or return null if there are none.
 * The selection that is returned leaves out later submissions, and has the daemon refuse the action
 * if more jobs match by then than were counted.
 */
async function countAndPin(action, { at_most, ...selection }) {
  const wanted = selection.state ? selection.state.split(",") : action.states;
  const state = action.states.filter((each) => wanted.includes(each)).join(",");
  if (!state) return null;
  if (action.stops && selection.worker) selection.still_on_worker = true;
  const newest = await get("jobs", { ...selection, state, order: "newest", limit: 1 });
  if (!newest.items.length) return null;
  const pinned = { ...selection, state, to_id: selection.to_id ?? newest.items[0].id };
  const counts = await get("jobs/counts", pinned);
  const total = Object.values(counts).reduce((sum, each) => sum + each);
  return total ? { counts, selection: { ...pinned, at_most: total } } : null;
}
