// Chooses the page from the URL, and redraws it every few seconds.

import { clearCache, get, isFinal, token } from "./api.js";
import { available } from "./available.js";
import { h, show } from "./dom.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { noteNavigation, restorePlace } from "./navigation.js";
import { overview } from "./overview.js";
import { announce, sentence } from "./parts.js";
import { UNKNOWN_TOKEN, signInForm } from "./sign-in.js";
import { spending } from "./spending.js";
import { sweep } from "./sweep.js";
import { worker } from "./worker.js";
import { workers } from "./workers.js";

/**
 * The pages. Each is a function from {me, id, query} to its content. A route with a `title` is in
 * the header, for the `roles` given or else for all. `under` names another path to mark there.
 */
const ROUTES = [
  { path: "", page: overview, title: "Overview" },
  { path: "jobs", page: jobs, title: "Jobs" },
  { path: "jobs/:id", page: job, under: "jobs" },
  { path: "sweeps/:id", page: sweep, under: "jobs" },
  { path: "spending", page: spending, title: "Spending" },
  { path: "available", page: available, title: "Free GPUs" },
  { path: "workers", page: workers, title: "Workers", roles: ["admin", "viewer"] },
  { path: "workers/:id", page: worker, under: "workers" },
];

const REFRESH = 2000;
const SLOWEST_REFRESH = 15000;

const header = document.querySelector("header");
const trouble = document.querySelector("#trouble");
const main = document.querySelector("main");

let me;
let timer;
let shownPath;
let shownToken;
let latestDraw = 0;

async function draw() {
  clearTimeout(timer);
  const thisDraw = ++latestDraw;
  const began = Date.now();
  const tokenUsed = token.get();
  const isOutdated = () => thisDraw !== latestDraw || tokenUsed !== token.get();
  if (noteNavigation()) announce();
  if (!tokenUsed) return showSignIn();
  if (tokenUsed !== shownToken) forgetUser();
  shownToken = tokenUsed;

  const { path, route, id, query } = readAddress();
  try {
    const caller = await get("me"); // Ask each time, since a reload can change the role.
    if (isOutdated()) return;
    if (caller.role !== me?.role) clearCache();
    me = caller;
    show(header, headerContent(route));
    const content = await route.page({ me, id, query });
    if (isOutdated()) return;
    present(path, content);
  } catch (error) {
    if (isOutdated()) return;
    if (error.status === 401) return signOut(UNKNOWN_TOKEN);
    const message = sentence(error.message);
    if (isFinal(error)) present(path, h("p.error", message));
    else show(trouble, h("p", "What is shown may be old: ", message, ". Trying again."));
  }
  // Poll a slow daemon less often.
  const pause = Math.min(SLOWEST_REFRESH, Math.max(REFRESH, 5 * (Date.now() - began)));
  if (!document.hidden) timer = setTimeout(draw, pause);
}

function readAddress() {
  const [path, ...search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = path.split("/");
  const pattern = id ? `${name}/:id` : name;
  const route = ROUTES.find((each) => each.path === pattern) ?? ROUTES[0];
  return { path, route, id, query: Object.fromEntries(new URLSearchParams(search.join("?"))) };
}

function present(path, content) {
  const isNewPage = path !== shownPath;
  shownPath = path;
  if (isNewPage) main.replaceChildren();
  show(main, content);
  show(trouble);
  if (isNewPage) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  restorePlace();
  const heading = main.querySelector("h1")?.textContent ?? "Error";
  document.title = `${heading} · ${me?.cluster ?? location.host} · dispatcher`;
}

function headerContent(current) {
  const marked = current.under ?? current.path;
  const offered = ROUTES.filter(({ title, roles }) => title && (!roles || roles.includes(me.role)));
  const links = offered.map(({ path, title }) =>
    h("a", { href: `#/${path}`, "aria-current": path === marked && "page" }, title));
  const who = me.name === me.role ? me.name : `${me.name}, ${me.role}`;
  return [
    h("strong", "dispatcher"),
    h("span.quiet.cluster", { title: `${me.cluster}, version ${me.version}` }, me.cluster),
    h("nav", { "aria-label": "Main" }, links),
    h("span.quiet.who", { title: who }, who),
    h("button", { onclick: switchTheme }, "Theme"),
    h("button", { onclick: () => signOut() }, "Sign out"),
  ];
}

function applyTheme() {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = (localStorage.theme ?? system) === "dark" ? "light" : "dark";
  applyTheme();
}

/** Take all that the last user saw off the page. */
function forgetUser() {
  me = shownPath = shownToken = undefined;
  clearCache();
  announce();
  document.querySelector("dialog")?.close();
  show(header, h("strong", "dispatcher"));
  show(trouble);
  main.replaceChildren();
}

function signOut(complaint) {
  token.forget();
  showSignIn(complaint);
}

function showSignIn(complaint) {
  if (main.querySelector("form.sign-in")) return; // Keep what has been typed.
  forgetUser();
  main.append(signInForm(complaint, draw));
  main.querySelector("input").focus();
  document.title = "Sign in · dispatcher";
}

/** Follow a sign-in, a sign-out or a change of theme in another tab. */
function followOtherTab() {
  applyTheme();
  draw();
}

applyTheme();
addEventListener("hashchange", draw);
addEventListener("changed", draw);
addEventListener("storage", followOtherTab);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) draw();
});
draw();
