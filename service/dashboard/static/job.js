import { call, query, request, route } from "./api.js";
import { h } from "./dom.js";
import { badge, downloads, duration, field, link, percent, problem, readOptions, verdict, when } from "./widgets.js";

export function jobPage(app, id) {
  const path = route`jobs/${id}`;
  let job, earlier;
  let log = "";
  let cursor = "0";

  async function load() {
    if (job?.finished_at) return;
    const fresh = await call(path);
    const news = await request(`${path}/log?cursor=${cursor}`);
    log += await news.text();
    cursor = news.headers.get("Octavo-Next");
    earlier ??= (await call(route`jobs` + query({ name: fresh.name, state: "succeeded", limit: 5 }))).items;
    job = fresh;
  }

  async function retry(form) {
    const options = readOptions(form.elements.options.value);
    location.hash = link`jobs/${(await call(`${path}/retry`, "POST", { options, replace: true })).id}`;
  }

  const actions = () =>
    h(
      "div.row",
      {},
      !job.finished_at && h("button", { key: "cancel", onclick: app.action(() => call(`${path}/cancel`, "POST")) }, "Cancel"),
      job.has_report && h("a.button", { href: link`jobs/${id}/report` }, "Open the report"),
    );

  const retryForm = () =>
    h(
      "details.card",
      { open: job.state !== "succeeded" && !document.querySelector("details.card") },
      h("summary", {}, "Retry on the same files"),
      h(
        "form",
        { onsubmit: app.action(retry) },
        field("Options", h("textarea", { name: "options", rows: 5, spellcheck: "false" }, JSON.stringify(job.options, null, 2))),
        h("p", {}, h("button", {}, "Retry")),
      ),
    );

  return {
    title: `Job ${id}`,
    load,
    draw: () => [
      h("h1", {}, `${job.name} `, badge(job.state)),
      h("p.soft", {}, h("code", {}, id), ", ", when(job.created_at), origin(job)),
      job.waiting && h("div.card.unsure", { key: "waiting" }, h("b", {}, "Waiting: "), job.waiting),
      job.error && problem(job.error, job.error.stage ? `It failed in ${job.error.stage}: ` : "It failed: "),
      job.version && outcome(job),
      h("div.grid", {}, job.stages.map(stageCard)),
      !job.finished_at && !job.waiting && h("p", { key: "left" }, timeLeft(job, earlier.find(({ kind }) => kind === job.kind))),
      actions(),
      job.finished_at && retryForm(),
      job.version && h("section", { key: "engines" }, h("h2", {}, "Engines"), downloads(app, job.name, job.version, job.engines)),
      job.warnings.length > 0 && h("section", { key: "warnings" }, h("h2", {}, "Warnings"), h("ul", {}, job.warnings.map((text) => h("li", {}, text)))),
      h("h2", {}, "Log"),
      h("pre.log.card", { tabindex: 0, "aria-label": "Log" }, log || "Nothing yet."),
    ],
  };
}

export function reportPage(_, id) {
  let page;
  return {
    title: "Report",
    load: async () => (page ??= await (await request(route`jobs/${id}/report.html`)).text()),
    draw: () => [
      h("p", {}, h("a", { href: link`jobs/${id}` }, "Back to the job")),
      h("iframe", { title: "Report", sandbox: true, srcdoc: page }),
    ],
  };
}

const origin = (job) => [
  Object.values(job.uploads).map((upload) => `, ${upload.filename}`),
  job.parent && `, adding engines to version ${job.parent}`,
  job.retry_of && [", a retry of ", h("a", { href: link`jobs/${job.retry_of}` }, job.retry_of)],
];

const outcome = (job) =>
  h(
    `div.card.${{ true: "good", false: "bad", null: "unsure" }[job.verdict.passed]}`,
    { key: "outcome" },
    h("a", { href: link`models/${job.name}` + query({ version: job.version }) }, `Version ${job.version}`),
    " ",
    verdict(job.verdict),
    job.verdict.int8_share > 0 && `. ${percent(job.verdict.int8_share)} of the multiply-adds are INT8.`,
  );

const stageCard = ({ name, state, done, total, activity, seconds }) =>
  h(
    "div.card",
    { key: name },
    h("div.split", {}, h("b", {}, name), badge(state)),
    h("progress", { "aria-label": name, max: total || 1, value: state === "succeeded" ? total || 1 : done }),
    h("div.split.soft", {}, h("span", {}, activity), h("span", {}, seconds == null ? "" : duration(seconds))),
  );

// An earlier job for the model is the better guide, since a stage finds more to do as it goes.
function timeLeft(job, earlier) {
  const stage = job.stages.find(({ state }) => state === "running");
  const own = stage?.done ? (stage.seconds * (stage.total - stage.done)) / stage.done : null;
  if (!earlier) return own === null ? "The time left is not known yet." : `At least ${duration(own)} left in ${stage.name}.`;
  const usual = job.stages.map((now, at) => (now.state === "succeeded" ? 0 : (earlier.stages[at].seconds ?? 0) - (now.seconds ?? 0)));
  const left = usual.map((seconds, at) => (job.stages[at] === stage && seconds < 0 ? (own ?? 0) : Math.max(seconds, 0)));
  return `About ${duration(left.reduce((sum, seconds) => sum + seconds))} left, going by version ${earlier.version}.`;
}
