// Fetches listings, and refreshes those that are costly for the daemon less often.

import { get, token } from "./api.js";

/** A reply is used again for this many times as long as it took, up to `LONGEST_REST` ms. */
const REST_FACTOR = 20;
const LONGEST_REST = 15000;
const REDRAW_TIME = 1000;

let last = null;

/** Like `get`, for the one listing that a page shows. */
export async function getPaced(path, query) {
  const key = JSON.stringify([token.get(), path, query]);
  if (last?.key === key && Date.now() < last.until) return last.reply;
  const began = Date.now();
  const mine = { key, until: 0, reply: last?.key === key ? last.reply : null };
  last = mine;
  mine.reply = await get(path, query);
  mine.until = Date.now() + Math.min(LONGEST_REST, REST_FACTOR * (Date.now() - began));
  return mine.reply;
}

/** Draw the page again without waiting for new data, as after a tick. */
export function redraw() {
  if (last?.reply) last.until = Math.max(last.until, Date.now() + REDRAW_TIME);
  dispatchEvent(new Event("changed"));
}

/** Draw the page again with new data, as after an action. */
export function refresh() {
  last = null;
  dispatchEvent(new Event("changed"));
}
