// What the pages say of a worker: its state, its troubles, and the commands that it can take.

import { h } from "./dom.js";
import { count, moment, number, percentage, size } from "./format.js";
import { badge, commandButton, link, meter, sentence, table } from "./parts.js";

export const workerLink = (worker) => link(worker.id, `workers/${worker.id}`);

export const isLeaving = (worker) => ["terminating", "gone"].includes(worker.state);

export const typeName = (each) => each.instance_type + (each.spot ? ", spot" : "");

export function cpuMeter({ cpus, cpus_given }) {
  return meter(cpus_given, cpus, `${number(cpus_given)} of ${number(cpus)}`);
}

export function memoryMeter({ memory, memory_given }) {
  return meter(memory_given, memory, `${size(memory_given)} of ${size(memory)}`);
}

/** Return the worker's badges. It is shown as "ready" only if nothing keeps work from it. */
export function stateBadges(worker) {
  if (isLeaving(worker)) return badge(worker.state);
  const badges = [];
  if (worker.mode !== "run") badges.push(badge(worker.mode));
  if (worker.barred.length) badges.push(badge("barred"));
  if (worker.resting_until) badges.push(h("span.badge.odd", "resting"));
  if (worker.queued) badges.unshift(badge("queued"));
  else if (worker.state !== "ready" || !badges.length) badges.unshift(badge(worker.state));
  if (worker.gpu_fault || worker.gpus.some((gpu) => gpu.fault)) badges.push(badge("gpu_fault"));
  return h("span.badges", badges);
}

/** Return a message without its full stop, to go inside a sentence. */
const clause = (message) => message?.replace(/\.$/, "");

function barSentence({ user, app, variant, until, reason }) {
  let work = variant ? (app ?? "jobs with no app") : "all work";
  if (variant && variant !== "default") work += ` (${variant})`;
  const whose = user ? ` of ${user}` : "";
  return `It is barred from ${work}${whose} until ${moment(until)}, since ${reason}.`;
}

/** Return the worker's faults and warnings, as sentences for an operator. */
export function troubles(worker) {
  if (worker.state === "gone") return [];
  const found = [];
  if (worker.state === "unreachable") {
    found.push(`It is unreachable: ${worker.reason?.message ?? "it does not answer."}`);
  }
  if (worker.gpu_fault) found.push(`Its GPUs cannot be read: ${clause(worker.gpu_fault)}.`);
  found.push(...worker.barred.map(barSentence));
  if (worker.resting_until) {
    found.push(`It lost its last attempts, and rests until ${moment(worker.resting_until)}.`);
  }
  for (const gpu of worker.gpus.filter((each) => each.fault)) {
    found.push(`A GPU is ${gpu.quarantined ? "quarantined" : "faulty"}: ${clause(gpu.fault)}.`);
  }
  const idle = worker.idle_gpu_jobs.map(({ job, user, message }) =>
    ["Job ", link(job, `jobs/${job}`), " of ", h("bdi", user), ": ", sentence(message)]);
  return [...found.map(sentence), ...idle, ...worker.warnings.map(sentence)];
}

/** Return sentences on why the worker is in its state and its mode, and on when it ends. */
export function notes(worker) {
  const found = [];
  const why = clause(worker.reason?.message);
  if (worker.queued) found.push(`It ${why ?? "waits in its scheduler's queue"}.`);
  else if (why && worker.state !== "unreachable") found.push(`It is ${worker.state}: ${why}.`);
  if (isLeaving(worker)) return found.map(sentence);
  if (worker.mode_reason) {
    const cause = clause(worker.mode_reason.message);
    found.push(`It is in ${worker.mode} mode, and takes no new jobs: ${cause}.`);
  }
  if (worker.expires_at) found.push(`It expires on ${moment(worker.expires_at)}.`);
  return found.map(sentence);
}

/** Return a button for a command. With a `detail` it asks first. */
function workerButton({ id }, text, command, detail, query) {
  const question = detail && `${text} worker ${id}?`;
  return commandButton(text, id, `workers/${id}/${command}`, { question, detail, query });
}

/** Return the buttons Drain and Hold. Resume stands in place of the one that is in force. */
export function modeButtons(worker) {
  if (isLeaving(worker)) return [];
  const drain = "It gets no more work. A cloud worker is then terminated once it is empty.";
  const hold = "It gets no more work, and is kept, at its price, until it is resumed.";
  const resume = () => workerButton(worker, "Resume", "resume");
  return [
    worker.mode === "drain" ? resume() : workerButton(worker, "Drain", "drain", drain),
    worker.mode === "hold" ? resume() : workerButton(worker, "Hold", "hold", hold),
  ];
}

/** Return a button for each command that the worker can take now. */
export function allButtons(worker) {
  if (isLeaving(worker)) return [];
  const { running } = worker;
  const move = `It gets no more work, and stops ${count(running, "job")} to carry on elsewhere.`;
  const end = "It ends now, and its jobs run again elsewhere.";
  const buttons = [
    ...modeButtons(worker),
    running > 0 && workerButton(worker, "Drain and move", "drain", move, { move: true }),
    worker.state === "ready" && workerButton(worker, "Retest", "retest"),
    workerButton(worker, "Terminate", "terminate", end),
  ];
  // Each keeps its place, so that a focused button never comes to mean another command.
  return buttons.map((button) => h("span", button));
}

function percentMeter(part) {
  return part != null && meter(part, 1, percentage(part));
}

function gpuHealth(gpu) {
  if (gpu.quarantined) return badge("quarantined");
  return badge(gpu.healthy ? "healthy" : "faulty");
}

function gpuMemory({ memory, memory_used }) {
  const used = memory_used ?? 0;
  return memory != null && meter(used, memory, `${size(used)} of ${size(memory)}`);
}

/** Return a table of the workers' GPUs. It names each GPU's worker if there are several. */
export function gpuTable(workers) {
  const gpus = workers.flatMap((worker) => worker.gpus.map((gpu) => ({ ...gpu, worker })));
  const columns = [
    ["GPU", (gpu) => h("span", { title: gpu.uuid }, gpu.uuid), "uuid"],
    ["Model", (gpu) => gpu.model, "whole"],
    ["Health", gpuHealth],
    ["Given to jobs", (gpu) => percentMeter(gpu.given), "load"],
    ["Utilisation", (gpu) => percentMeter(gpu.utilisation), "load"],
    ["Memory", gpuMemory, "load"],
    ["Notes", (gpu) => sentence(gpu.fault) ?? (gpu.busy && `It is used by ${gpu.busy}.`), "prose"],
  ];
  if (workers.length > 1) columns.unshift(["Worker", (gpu) => workerLink(gpu.worker)]);
  return table("GPUs", columns, gpus, "", (gpu) => gpu.worker.id + gpu.uuid);
}
