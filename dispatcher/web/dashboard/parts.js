// The components that the pages share.

import { call } from "./api.js";
import { confirmation } from "./confirm.js";
import { h, show } from "./dom.js";
import { count, number, words } from "./format.js";
import { turnPage } from "./navigation.js";

const TONES = {
  good: ["succeeded", "ready", "healthy"],
  active: ["launching", "booting", "preparing", "running", "uploading", "voting", "publishing"],
  bad: [
    "failed", "out_of_memory", "out_of_disk", "timed_out", "lost", "gpu_fault", "setup_failed",
    "unreachable", "faulty", "quarantined", "outvoted",
  ],
  odd: ["drain", "hold", "paused", "preempted", "barred", "terminating"],
};

/** Return a state's name, in the colour of its kind. */
export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "plain";
  return h(`span.badge.${tone}`, words(state));
}

/** Return the address of a page. Empty parameters are left out. */
export function address(page, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `#/${page}?${given}` : `#/${page}`;
}

export const link = (text, page, query) => h("a", { href: address(page, query) }, text);

export const jobLink = (job) => link(h("bdi", job.name || job.id), `jobs/${job.id}`);

/** Return the link above a page's heading that leads back, given its attributes. */
export const backLink = (text, attributes) =>
  h("p.back", h("a", attributes, h("span", { "aria-hidden": "true" }, "← "), text));

export const section = (title, ...content) => h("section", h("h2", title), content);

export const nothing = (...text) => h("p.nothing", text);

/** Return a message of the daemon's as children for `h`, with what is in backticks as code. */
export function sentence(text) {
  if (text == null) return null;
  // A split on a pattern with one group puts what the group matched at the odd positions.
  const pieces = text.split(/`([^`]+)`/);
  return pieces.map((piece, index) => (index % 2 === 1 ? h("code", piece) : piece));
}

/** Return a paragraph that says why a part of the page cannot be shown. */
export const failure = (message) => h("p.error", { role: "alert" }, sentence(message));

/**
 * Return a table, or `empty` if there are no rows.
 * Each column is [title, function from a row to its cell, CSS class].
 */
export function table(label, columns, rows, empty, keyOf = (row) => row.id ?? row.name) {
  if (!rows.length) return nothing(empty);
  const selector = (tag, kind) => (kind ? `${tag}.${kind}` : tag);
  const titles = columns.map(([title, , kind]) => h(selector("th", kind), { scope: "col" }, title));
  const cells = (row) => columns.map(([, cellOf, kind]) => h(selector("td", kind), cellOf(row)));
  return h("div.scroll",
    h("table", { "aria-label": label },
      h("thead", h("tr", titles)),
      h("tbody", rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row))))));
}

/** Like `table`, but on a phone each row is a few lines, without its columns of class `minor`. */
export const stackedTable = (...parts) => h("div.stacked", table(...parts));

export const meter = (used, all, text) =>
  h("span.meter", h("progress", { max: all || 1, value: used, "aria-hidden": "true" }), text);

/** Return a tile with one figure. With `href` it is a link. */
export function tile(name, value, note, href) {
  const content = [h("span", name), h("strong", value), h("small", note)];
  return href ? h("a.tile", { href }, content) : h("div.tile", content);
}

/** Return a list of [name, value] pairs, without those that have no value. */
export function descriptionList(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "");
  return h("dl", known.map(([name, value]) =>
    h("div", { "data-key": name }, h("dt", name), h("dd", value))));
}

/** Return a link to another page of a listing, or without a `query` only its text. */
export function pageLink(text, page, query) {
  if (!query) return h("a", { "aria-disabled": "true" }, text);
  return h("a", { href: address(page, query), onclick: turnPage }, text);
}

/** Return where a page is in its listing, such as "51 to 100 of 600 jobs". */
export function position(offset, shown, total, noun = "job") {
  return `${number(offset + 1)} to ${number(offset + shown)} of ${count(total, noun)}`;
}

/** Return a row of links, one for each value of a parameter, with the chosen one marked. */
export function choices(label, options, chosen, addressOf) {
  const links = options.map(([value, text]) =>
    h("a", { href: addressOf(value), "aria-current": value === chosen && "true" }, text));
  return h("nav.choices", { "aria-label": label }, links);
}

/**
 * Show a message in the status line, which screen readers read out, until it is dismissed or the
 * page changes. The message is text, or children for `h`. With no message, clear the line.
 */
export function announce(message, { isError = false } = {}) {
  const line = document.querySelector("#status");
  line.replaceChildren(); // So that the same message is read out again.
  if (!message) return;
  show(line, h(isError ? "p.bad" : "p.active",
    h("span", typeof message === "string" ? sentence(message) : message),
    h("button", { type: "button", onclick: () => announce() }, "Dismiss")));
}

/** Run an asynchronous function, and say in the status line if it fails. */
export async function reportFailure(work) {
  announce();
  try {
    await work();
  } catch (refusal) {
    announce(`Not done: ${refusal.message}`, { isError: true });
  }
}

/**
 * Return a button that POSTs to `path`. With a `question` it asks first, and adds the `detail`.
 * `subject` tells screen readers what it acts on.
 */
export function commandButton(text, subject, path, { question, detail, query } = {}) {
  async function onclick() {
    const yes = `Yes, ${text.toLowerCase()}`;
    if (question && !(await confirmation(question, yes, h("p", detail)))) return;
    await reportFailure(() => call("POST", path, query));
    dispatchEvent(new Event("changed"));
  }
  return h("button", { type: "button", "aria-label": `${text} ${subject}`, onclick }, text);
}
