// Lists a job's outputs and its latest checkpoint, with buttons that download them.

import { download, get, getEvery } from "./api.js";
import { h } from "./dom.js";
import { count, number, size } from "./format.js";
import { link, nothing, reportFailure, section, sentence, table } from "./parts.js";

const MOST_SHOWN = 100;
const CHECKPOINT_REFRESH = 10;

let filter = { job: null, text: "" };

const mayDownload = (me) => me.role !== "viewer";

/** Return the section of the job's outputs, or null if it has published none. */
export function outputsSection(job, me) {
  if (!job.outputs.length) return null;
  const text = filter.job === job.id ? filter.text : "";
  const matching = job.outputs.filter((file) => file.path.includes(text));
  const total = job.outputs.reduce((sum, file) => sum + file.size, 0);
  const hasButton = (file) => mayDownload(me) && !file.path.endsWith("/");
  const columns = [
    ["Path", (file) => [h("bdi", file.path), destination(file)], "file"],
    ["Size", (file) => size(file.size), "number"],
    ["", (file) => hasButton(file) && downloadButton(job, file.path), "actions"],
  ];
  const shown = matching.slice(0, MOST_SHOWN);
  return section("Outputs",
    h("div.files-bar",
      h("span.quiet", `${count(job.outputs.length, "file")}, ${size(total)}. `,
        mayDownload(me) && sentence(`\`dispatcher download ${job.id}\` gets them all.`)),
      job.outputs.length > MOST_SHOWN && filterField(job, text)),
    table("Outputs", columns, shown, "No path matches.", (file) => file.url),
    matching.length > shown.length &&
      nothing(`These are the first ${MOST_SHOWN} of ${number(matching.length)}.`));
}

/** Return the section of the job's latest checkpoint, or null if there is none to offer. */
export async function checkpointSection(job, me) {
  if (!job.spec.checkpoint || !job.attempts.length || !mayDownload(me)) return null;
  const query = { checkpoint: true };
  let saved;
  try {
    saved = await getEvery(CHECKPOINT_REFRESH, `jobs/${job.id}/files`, query);
  } catch (refusal) {
    // Storage that fails must not take the rest of the page with it.
    return section("Checkpoint", nothing("It cannot be listed: ", sentence(refusal.message)));
  }
  const columns = [
    ["File", (file) => file.path, "file"],
    ["Size", (file) => size(file.size), "number"],
    ["", (file) => downloadButton(job, file.path, query), "actions"],
  ];
  const empty = job.ended_at ? "None is kept." : "None has been saved yet.";
  const files = table("Checkpoint", columns, saved.items, empty, (file) => file.path);
  return section("Checkpoint", files);
}

function destination({ url, replaced_by: replacer }) {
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
