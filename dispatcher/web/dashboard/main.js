// Signs in, chooses the page from the URL, and redraws it every few seconds.

import { get, token } from "./api.js";
import { available } from "./available.js";
import { h, show } from "./dom.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { overview } from "./overview.js";
import { sweep } from "./sweep.js";
import { workers } from "./workers.js";

const REFRESH = 2000;
const [header, trouble, main] = ["header", "#trouble", "main"].map((each) => document.querySelector(each));

let me, timer, drawn;
let turn = 0;

async function draw() {
  clearTimeout(timer);
  const [mine, began] = [++turn, Date.now()];
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = path.split("/");
  if (!token.get()) return signIn();
  try {
    me ??= await get("me");
    show(header, bar(name));
    const page = name === "jobs" ? (id ? job : jobs) : name === "sweeps" ? sweep : name === "workers" ? workers : overview;
    const content = await page({ me, id, query: Object.fromEntries(new URLSearchParams(search)) });
    if (mine !== turn) return;
    present(path, content);
    show(trouble);
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return signIn("That token is not known here.");
    if (error.status >= 400 && error.status < 500) present(path, h("p.error", error.message));
    else show(trouble, h("p", `What is shown may be old: ${error.message}. Trying again.`));
  }
  // Poll a slow daemon less often.
  if (!document.hidden) timer = setTimeout(draw, Math.max(REFRESH, 5 * Math.min(Date.now() - began, 3000)));
}

function present(path, content) {
  if (path !== drawn) main.replaceChildren();
  show(main, content);
  if (path !== drawn) main.focus({ preventScroll: true });
  if (path !== drawn) scrollTo(0, 0);
  drawn = path;
  document.title = `${main.querySelector("h1")?.textContent ?? "Error"} · ${me?.cluster ?? location.host} · dispatcher`;
}

function bar(current) {
  const pages = [["", "Overview"], ["jobs", "Jobs"], ["spending", "Spending"], ["available", "Free GPUs"], ...(me.role === "user" ? [] : [["workers", "Workers"]])];
  return [
    h("strong", "dispatcher"), h("span.quiet", me.cluster),
    h("nav", { "aria-label": "Main" }, pages.map(([name, text]) =>
      h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, text))),
    h("span.quiet", { title: `Version ${me.version}` }, me.name === me.role ? me.name : `${me.name}, ${me.role}`),
    h("button", { onclick: switchTheme }, "Theme"),
    h("button", { onclick: () => signIn() }, "Sign out"),
  ];
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

function signIn(complaint) {
  function onsubmit(event) {
    event.preventDefault();
    token.set(event.target.token.value.trim());
    draw();
  }
  token.forget();
  me = drawn = undefined;
  turn++;
  show(header, h("strong", "dispatcher"));
  show(trouble);
  main.replaceChildren(h("form.sign-in", { onsubmit },
    h("h1", "Sign in"),
    h("label", "Token", h("input", { name: "token", type: "password", required: true, pattern: " *[!-~]+ *", autocomplete: "current-password" })),
    h("p.quiet", "The admin's is in the file named token in the daemon's state directory."),
    h("button", "Sign in"),
    complaint && h("p.error", { role: "alert" }, complaint)));
  main.querySelector("input").focus();
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
addEventListener("hashchange", draw);
addEventListener("changed", draw);
document.addEventListener("visibilitychange", () => document.hidden || draw());
draw();
