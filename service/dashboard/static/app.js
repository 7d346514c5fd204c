// Chooses the page from the address, and keeps it up to date.
// A page is made by a function of the app, and has a `title`, `draw()`, and mostly a `load()` that is polled.

import { call, token } from "./api.js";
import { comparePage } from "./compare.js";
import { h, patch } from "./dom.js";
import { jobPage, reportPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { modelPage, modelsPage } from "./models.js";
import { routesPage } from "./routes.js";
import { signInPage } from "./sign_in.js";
import { submitPage } from "./submit.js";
import { problem } from "./widgets.js";
import { workersPage } from "./workers.js";

const PAGES = {
  jobs: jobsPage,
  "jobs/*": jobPage,
  "jobs/*/report": reportPage,
  submit: submitPage,
  models: modelsPage,
  "models/*": modelPage,
  "models/*/compare": comparePage,
  workers: workersPage,
  api: routesPage,
};
const SECTIONS = { jobs: "Jobs", submit: "Submit", models: "Models", workers: "Workers", api: "API" };
const THEMES = ["auto", "light", "dark"];
const [header, notice, main] = ["header", "notice", "main"].map((id) => document.getElementById(id));
let page, section, timer, isLoaded, loadError, actionError, identity;
let loading = Promise.resolve();

const app = {
  draw,
  open,
  refresh,
  // Changes the address's query without leaving the page.
  remember: (query) => history.replaceState(null, "", `${location.hash.split("?")[0] || "#/jobs"}${query}`),
  // For a click or a submit: runs it once at a time, and shows what goes wrong.
  action: (work) => async (event) => {
    event.preventDefault();
    const source = event.currentTarget;
    if (source.isBusy) return;
    source.isBusy = true;
    actionError = null;
    try {
      await work(source, event);
    } catch (error) {
      actionError = error;
    }
    source.isBusy = false;
    draw();
    refresh();
  },
};

function open() {
  const [path, query] = (location.hash.slice(2) || (location.pathname.endsWith("/docs") ? "api" : "jobs")).split("?");
  const parts = path.split("/");
  section = parts[0];
  const make = PAGES[parts.map((part, at) => (at === 1 ? "*" : part)).join("/")] ?? jobsPage;
  identity = null;
  show(make(app, decodeURIComponent(parts[1] ?? ""), new URLSearchParams(query)));
}

function show(next) {
  [page, isLoaded, loadError, actionError] = [next, !next.load, null, null];
  document.title = `${page.title} · Octavo`;
  main.replaceChildren();
  draw();
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  refresh();
}

// Loads never overlap, so a slow answer cannot overwrite a newer one.
function refresh() {
  const polled = page;
  loading = loading.then(async () => {
    clearTimeout(timer);
    if (polled !== page || !page.load) return;
    try {
      if (token.get()) identity ??= await call("v1/me");
      await polled.load();
      if (polled === page) [isLoaded, loadError] = [true, null];
    } catch (error) {
      if (polled !== page) return;
      if (error.code === "unauthorized") return show(signInPage(app, token.get() && error));
      loadError = error;
    }
    draw();
    timer = setTimeout(() => document.hidden || refresh(), 1000);
  });
}

function draw() {
  const theme = localStorage.getItem("octavo-theme") ?? "auto";
  document.documentElement.dataset.theme = theme;
  const links = Object.entries(SECTIONS).map(([path, text]) => h("a", { href: `#/${path}`, "aria-current": path === section && "page" }, text));
  patch(header, [
    h("strong", {}, "Octavo"),
    h("nav", {}, links),
    h("button", { key: "theme", onclick: () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]) }, `Theme: ${theme}`),
    identity?.token && h("button", { key: "leave", title: `${identity.token}, ${identity.scope}`, onclick: signOut }, "Sign out"),
  ]);
  const error = actionError ?? loadError;
  patch(notice, error && problem(error));
  if (isLoaded) patch(main, page.draw());
}

function setTheme(theme) {
  localStorage.setItem("octavo-theme", theme);
  draw();
}

function signOut() {
  token.set(null);
  open();
}

addEventListener("hashchange", () => {
  open();
  scrollTo(0, 0);
});
document.addEventListener("visibilitychange", refresh);
notice.onclick = () => getSelection().isCollapsed && ((actionError = null), draw());
// A file that misses its box would otherwise replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());
open();
