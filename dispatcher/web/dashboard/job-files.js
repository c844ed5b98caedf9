// Lists a job's outputs and its latest checkpoint, with buttons that download them.

import { download, get, getEvery } from "./api.js";
import { h } from "./dom.js";
import { count, number, size } from "./format.js";
import { link, nothing, reportFailure, section, sentence, table } from "./parts.js";

const MOST_SHOWN = 100;
const CHECKPOINT_REFRESH = 10; // In seconds.
const LISTING_WAIT = 2000;

/** The requests for checkpoints that have yet to be answered, by job. */
const listings = new Map();
let filter = { job: null, text: "" };

const mayDownload = (me) => me.role !== "viewer";
const isGone = (file) => file.removed || Boolean(file.replaced_by);

/** Return the section of the job's outputs, or null if it has published none. */
export function outputsSection(job, me) {
  if (!job.outputs.length) return null;
  const text = filter.job === job.id ? filter.text : "";
  const matching = job.outputs.filter((file) => file.path.includes(text));
  const total = job.outputs.reduce((sum, file) => sum + file.size, 0);
  const hasButton = (file) => mayDownload(me) && !file.path.endsWith("/") && !isGone(file);
  const columns = [
    ["Path", (file) => [h("bdi", file.path), destination(file)], "file"],
    ["Size", (file) => size(file.size), "number"],
    ["", (file) => hasButton(file) && downloadButton(job, file.path), "actions"],
  ];
  const shown = matching.slice(0, MOST_SHOWN);
  return section("Outputs",
    h("div.files-bar",
      h("span.quiet", `${count(job.outputs.length, "file")}, ${size(total)}. `,
        availability(job, me)),
      job.outputs.length > MOST_SHOWN && filterField(job, text)),
    table("Outputs", columns, shown, "No path matches.", (file) => file.url),
    matching.length > shown.length &&
      nothing(`These are the first ${MOST_SHOWN} of ${number(matching.length)}.`));
}

/** Return the section of the job's latest checkpoint, or null if there is none to offer. */
export async function checkpointSection(job, me) {
  if (!job.spec.checkpoint || !job.attempts.length || !mayDownload(me)) return null;
  const query = { checkpoint: true };
  const saved = await listCheckpoint(job, query);
  if (!saved.items) return section("Checkpoint", nothing(sentence(saved.note)));
  const columns = [
    ["File", (file) => file.path, "file"],
    ["Size", (file) => size(file.size), "number"],
    ["", (file) => downloadButton(job, file.path, query), "actions"],
  ];
  const empty = job.ended_at ? "None is kept." : "None has been saved yet.";
  const files = table("Checkpoint", columns, saved.items, empty, (file) => file.path);
  return section("Checkpoint", files);
}

/** Return {items}, or else {note}. Slow or failing storage must not hold up the page. */
function listCheckpoint(job, query) {
  if (!listings.has(job.id)) {
    const listing = getEvery(CHECKPOINT_REFRESH, `jobs/${job.id}/files`, query)
      .catch((refusal) => ({ note: `It cannot be listed: ${refusal.message}` }))
      .finally(() => listings.delete(job.id));
    listings.set(job.id, listing);
  }
  const late = new Promise((resolve) => {
    setTimeout(resolve, LISTING_WAIT, { note: "Its storage has not answered yet." });
  });
  return Promise.race([listings.get(job.id), late]);
}

function availability(job, me) {
  const gone = job.outputs.filter(isGone).length;
  if (gone) return `${count(gone, "file")} can no longer be downloaded.`;
  return mayDownload(me) && sentence(`\`dispatcher download ${job.id}\` gets them all.`);
}

function destination({ url, removed, replaced_by: replacer }) {
  if (removed) return h("small", "no longer kept");
  if (url.startsWith("kept:")) return null;
  const overwritten = replacer && [", overwritten by ", link(replacer, `jobs/${replacer}`)];
  return h("small", h("bdi", url), overwritten);
}

function filterField(job, text) {
  function oninput(event) {
    filter = { job: job.id, text: event.target.value };
    dispatchEvent(new Event("changed"));
  }
  const label = "Filter by path";
  // The field is left alone by a refresh, which may have begun before the latest key.
  const attributes = { "data-own": true, value: text, placeholder: label, "aria-label": label };
  return h("input", { type: "search", oninput, ...attributes });
}

function downloadButton(job, path, query) {
  async function save() {
    // Look the id up now, since a newer checkpoint has another.
    const { items } = await get(`jobs/${job.id}/files`, query);
    const file = items.find((each) => each.path === path);
    if (!file) throw new Error(`${path} is no longer there.`);
    await download(`jobs/${job.id}/files/${encodeURIComponent(file.id)}/link`);
  }
  const onclick = () => reportFailure(save);
  return h("button", { type: "button", "aria-label": `Download ${path}`, onclick }, "Download");
}
