// Fetches the spending page's reports. They are heavy requests, so each is fetched once, in the
// background, and kept until the user asks for another, refreshes it or leaves the page.

import { call } from "./api.js";

/** The milliseconds for which a report may wait for its turn and be worked out. */
const PATIENCE = 300_000;

const reports = new Map();

/**
 * Return the report that has this `name`, and start to fetch it if its query is new.
 * It gets a `value` or an `error` when the reply comes, and the page is then redrawn.
 */
export function report(name, me, path, query) {
  const key = JSON.stringify([me.name, me.role, path, query]);
  if (reports.get(name)?.key !== key) {
    reports.get(name)?.request.abort();
    const fresh = { key, request: new AbortController() };
    reports.set(name, fresh);
    load(fresh, path, query);
  }
  return reports.get(name);
}

async function load(fresh, path, query) {
  const signal = AbortSignal.any([fresh.request.signal, AbortSignal.timeout(PATIENCE)]);
  try {
    const reply = await call("GET", path, query, signal);
    fresh.value = await reply.json();
    fresh.at = new Date();
  } catch (error) {
    fresh.error = error;
  }
  if (!fresh.request.signal.aborted) dispatchEvent(new Event("changed"));
}

/** Drop all reports. The daemon stops working on those that are still being fetched. */
export function forgetReports() {
  for (const each of reports.values()) each.request.abort();
  reports.clear();
}
