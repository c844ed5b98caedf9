// Calls the daemon's API. The token is in local storage, which all tabs share. It is never a
// cookie, so no other site can make the browser send it, and it is never in a URL.

const TOKEN_KEY = "token";
const TIMEOUT = 30000;

/** A request that failed. Its status is 0 if there was no reply, and `code` is the problem's. */
export class Refusal extends Error {
  constructor(status, detail, code) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

/** Return whether the daemon refused the request itself, so that trying again will not help. */
export const isFinal = (error) => error.status >= 400 && error.status < 500 && error.status !== 429;

export const token = {
  get: () => localStorage.getItem(TOKEN_KEY),
  set: (value) => localStorage.setItem(TOKEN_KEY, value),
  forget: () => localStorage.removeItem(TOKEN_KEY),
};

async function request(path, query, options, bearer = token.get()) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const headers = { Authorization: `Bearer ${bearer}` };
  let reply;
  try {
    reply = await fetch(`api/v1/${path}?${new URLSearchParams(given)}`, {
      ...options,
      headers,
      cache: "no-store",
      signal: options.signal ?? AbortSignal.timeout(TIMEOUT),
    });
  } catch {
    throw new Refusal(0, "the daemon does not answer");
  }
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ detail: `HTTP ${reply.status}` }));
  throw new Refusal(reply.status, problem.detail, problem.code);
}

/**
 * Send a request and return its response, or throw a Refusal.
 * Empty parameters are left out, and a `body` is sent as JSON.
 */
export function call(method, path, query = {}, signal = undefined, body = undefined) {
  return request(path, query, { method, signal, body: JSON.stringify(body) });
}

/** Return the JSON reply to a GET. */
export async function get(path, query) {
  const reply = await call("GET", path, query);
  return reply.json();
}

/** Throw a Refusal unless the daemon accepts this token. */
export async function checkToken(candidate) {
  await request("me", {}, { method: "GET" }, candidate);
}

const cache = new Map();

/** Like `get`, but caches the reply for `seconds`. Use it for what is costly or changes slowly. */
export async function getEvery(seconds, path, query) {
  for (const [key, entry] of cache) {
    if (entry.until <= Date.now()) cache.delete(key);
  }
  const key = JSON.stringify([token.get(), path, query]);
  if (cache.has(key)) return cache.get(key).value;
  const value = await get(path, query);
  cache.set(key, { value, until: Date.now() + seconds * 1000 });
  return value;
}

/** Drop the replies that `getEvery` has cached. */
export function clearCache() {
  cache.clear();
}

/**
 * Have the browser save a file, given the route that makes a signed link to it. The browser
 * streams it to disk, so its size does not matter.
 */
export async function download(linkPath, query) {
  const { url } = await get(linkPath, query);
  const anchor = document.createElement("a");
  anchor.href = `.${url}`; // A proxy may serve the daemon below a prefix.
  anchor.download = "";
  anchor.click();
}
