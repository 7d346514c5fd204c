import { firstItems, query, route } from "./api.js";
import { h } from "./dom.js";
import { badge, command, curl, empty, field, link, select, table, verdict, when } from "./widgets.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
const PAGE = 50;

export function jobsPage(app, _, asked) {
  let filters = { name: asked.get("name") ?? "", state: asked.get("state") ?? "" };
  let count = PAGE;
  let found;

  function filter({ currentTarget: form }) {
    filters = { name: form.elements.name.value.trim(), state: form.elements.state.value };
    app.remember(query(filters));
    app.refresh();
  }

  const list = () => [
    table(found.items, (job) => job.id, {
      Job: (job) => h("a", { href: link`jobs/${job.id}` }, h("code", {}, job.id)),
      Model: (job) => job.name,
      State: (job) => badge(job.state),
      Progress: progress,
      Created: (job) => when(job.created_at),
    }),
    found.hasMore && h("button", { onclick: app.action(() => (count += PAGE)) }, "Show older jobs"),
  ];

  return {
    title: "Jobs",
    load: async () => (found = await firstItems(route`jobs`, filters, count)),
    draw: () => [
      h("h1", {}, "Jobs"),
      h(
        "form.row",
        { oninput: filter, onsubmit: (event) => event.preventDefault() },
        field("Model's name", h("input", { name: "name", type: "search", value: filters.name })),
        field("State", select("state", [["", "any"], ...STATES], filters.state)),
      ),
      found.items.length ? list() : filters.name || filters.state ? empty("No job has that name and state.") : firstSteps(),
    ],
  };
}

function progress(job) {
  if (job.error) return [h("code", {}, job.error.code), job.error.stage && ` in ${job.error.stage}`];
  if (job.version) return [h("a", { href: link`models/${job.name}` + query({ version: job.version }) }, `version ${job.version}`), " ", verdict(job.verdict)];
  const stage = job.stages.find(({ state }) => state === "running");
  return job.waiting ?? (stage && `${stage.name}: ${stage.activity || "starting"}`);
}

const firstSteps = () =>
  empty(
    h("p", {}, "There are no jobs yet. Start with a model, and a few hundred inputs like those that it will see."),
    h("p", {}, h("a.button.primary", { href: "#/submit" }, "Submit a model"), " or send them from a shell:"),
    command(curl(route`jobs`, "-F name=my-model -F model=@model.onnx -F dataset=@calibration.npz")),
  );
