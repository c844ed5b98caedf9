// Calls the daemon's API. The token is kept for this tab only, and is never a cookie.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

export async function call(method, path, query = {}, signal = AbortSignal.timeout(30000), body) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const headers = { Authorization: `Bearer ${token.get()}` };
  let reply;
  try {
    reply = await fetch(`api/v1/${path}?${new URLSearchParams(given)}`, { method, headers, signal, body: JSON.stringify(body) });
  } catch {
    throw new Refusal(0, "the daemon does not answer");
  }
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ detail: `HTTP ${reply.status}` }));
  throw Object.assign(new Refusal(reply.status, problem.detail), { code: problem.code });
}

export const get = async (path, query) => (await call("GET", path, query)).json();

const kept = new Map();

/** Like `get`, but caches the reply for `seconds`. Use it for what is costly to compute or changes slowly. */
export async function getEvery(seconds, path, query) {
  const key = JSON.stringify([token.get(), path, query]);
  if (!(Date.now() < kept.get(key)?.until)) {
    kept.set(key, { value: await get(path, query), until: Date.now() + seconds * 1000 });
  }
  return kept.get(key).value;
}
