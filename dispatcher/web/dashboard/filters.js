// The filter that the list of jobs and a sweep's table share. It is kept in the page's address.

import { h } from "./dom.js";
import { number } from "./format.js";
import { address, choices } from "./parts.js";

export const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

const LONGEST_PATTERN = 256;

const FIELDS = {
  name: { label: "Name", hint: "Name or pattern" },
  user: { label: "User" },
  app: { label: "App" },
  label: { label: "Label, as KEY=VALUE", hint: "Label: key=value" },
  worker: { label: "Worker" },
  since: { label: "Since", hint: "Since, as in 2h" },
  submission: { label: "Submission" },
  id: { label: "Job id" },
};

export const ALL_FIELDS = Object.keys(FIELDS);

/** Return the state, and those of the named fields, that the address gives a value. */
export function readFilter(query, names) {
  const given = [...names, "state"].filter((name) => query[name]);
  return Object.fromEntries(given.map((name) => [name, query[name]]));
}

/** Return the filter as the API takes it. A plain word matches any part of a name, in any case. */
export function asSelection(filter) {
  const isPlainWord = filter.name && !/[*?]|\[.+\]/.test(filter.name);
  if (!isPlainWord) return filter;
  // A word that is too long to spell out in both cases must match as it was typed.
  const patterns = [`*${inAnyCase(filter.name)}*`, `*${filter.name}*`];
  const name = patterns.find((each) => each.length <= LONGEST_PATTERN) ?? filter.name;
  return { ...filter, name };
}

/** Return a pattern such as "[fF][iI][tT]-4" for "fit-4". */
function inAnyCase(word) {
  return word.replace(/\p{L}|\[/gu, (letter) => {
    const cases = new Set([letter, letter.toLowerCase(), letter.toUpperCase()]);
    // The capital of a letter such as ß is two letters, which a set cannot hold.
    return `[${[...cases].filter((each) => each.length === letter.length).join("")}]`;
  });
}

/** Return the form for the named fields. It leads to `page`, with `kept` still in the address. */
export function filterForm(page, names, filter, kept = {}) {
  function onsubmit(event) {
    event.preventDefault();
    const typed = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = address(page, { ...Object.fromEntries(typed), state: filter.state, ...kept });
  }
  const inputs = names.map((name) => {
    const { label, hint = label } = FIELDS[name];
    const asTyped = { autocapitalize: "off", spellcheck: "false" };
    const labels = { placeholder: hint, "aria-label": label };
    return h("input", { name, value: filter[name], ...labels, ...asTyped });
  });
  const isSet = names.some((name) => filter[name]);
  return h("form.job-filters", { role: "search", onsubmit },
    inputs,
    h("span", h("button", "Filter"), isSet && h("a", { href: address(page, kept) }, "Clear")));
}

export const totalOf = (counts) => STATES.reduce((sum, state) => sum + counts[state], 0);

/** Return the states that have jobs in `counts`, and that the filter lets through. */
export function statesPresent(counts, filter) {
  const wanted = filter.state ? filter.state.split(",") : STATES;
  return wanted.filter((state) => counts[state]);
}

/** Return a link for each state, with its count. `query` is what the links keep. */
export function stateChoices(page, query, counts) {
  const options = [
    ["", `all ${number(totalOf(counts))}`],
    ...STATES.map((state) => [state, `${state} ${number(counts[state])}`]),
  ];
  const addressOf = (state) => address(page, { ...query, state });
  return choices("State", options, query.state ?? "", addressOf);
}
