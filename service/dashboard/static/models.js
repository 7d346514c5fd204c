import { call, firstItems, query, route } from "./api.js";
import { h } from "./dom.js";
import { badge, downloads, empty, field, link, percent, problem, select, table, verdict, when } from "./widgets.js";

const PAGE = 50;

export function modelsPage(app) {
  let count = 4 * PAGE;
  let found;
  return {
    title: "Models",
    load: async () => (found = await firstItems(route`models`, {}, count)),
    draw: () => [
      h("h1", {}, "Models"),
      found.items.length
        ? table(found.items, (model) => model.name, {
            Model: ({ name }) => h("a", { href: link`models/${name}` }, name),
            Latest: ({ latest }) => (latest ? `version ${latest}` : "withdrawn"),
            Verdict: (model) => model.verdict && verdict(model.verdict),
          })
        : empty("A model is listed once a job for it succeeds. ", h("a", { href: "#/submit" }, "Submit one.")),
      found.hasMore && h("button", { onclick: app.action(() => (count += 4 * PAGE)) }, "Show more"),
    ],
  };
}

export function modelPage(app, name, asked) {
  const model = route`models/${name}`;
  const compared = new Set();
  let ref = asked.get("version") ?? "latest";
  let count = PAGE;
  let versions, aliases, shown;

  async function load() {
    const wanted = ref;
    const manifest = call(route`models/${name}/versions/${wanted}`).catch((error) => ({ error }));
    [versions, aliases] = await Promise.all([firstItems(`${model}/versions`, {}, count), call(`${model}/aliases`)]);
    shown = { ref: wanted, ...(await manifest) };
  }

  function tick({ currentTarget: box }) {
    compared[box.checked ? "add" : "delete"](box.value);
    app.draw();
  }

  function choose({ currentTarget: { value } }) {
    app.remember(query({ version: (ref = value) }));
    app.refresh();
  }

  const promote = ({ elements }) => call(route`models/${name}/aliases/${elements.alias.value.trim()}`, "PUT", { version: elements.version.value });
  const compare = () => (location.hash = link`models/${name}/compare` + query({ versions: [...compared].sort((a, b) => a - b).join() }));

  const versionTable = () =>
    table(versions.items, (own) => own.version, {
      Version: ({ version }) => h("label", {}, h("input", { type: "checkbox", value: version, "aria-label": `Compare version ${version}`, onchange: tick }), ` ${version}`),
      Verdict: (own) => (own.withdrawn ? [badge("withdrawn", "bad"), ` ${own.withdrawn}`] : verdict(own.verdict)),
      INT8: (own) => percent(own.verdict.int8_share),
      Targets: (own) => own.targets.join(", "),
      "Aliases and tags": (own) => [own.aliases.map((alias) => [badge(alias, "running"), " "]), Object.entries(own.tags).map((pair) => `${pair.join("=")} `)],
      Created: (own) => h("a", { href: link`jobs/${own.job_id}`, title: "Its job" }, when(own.created_at)),
      Report: (own) => h("a", { href: link`jobs/${own.job_id}/report` }, "report"),
    });

  const aliasTable = () =>
    table(aliases.items, (own) => own.alias, {
      Alias: (own) => own.alias,
      Version: (own) => own.version,
      Moved: ({ history: [last] }) => [when(last.moved_at), last.moved_by && ` by ${last.moved_by}`],
      Before: ({ history }) => history.slice(1, 9).map((move) => move.version ?? "removed").join(", "),
      Undo: ({ alias, history }) =>
        history.length > 1 && h("button", { onclick: app.action(() => call(route`models/${name}/aliases/${alias}/rollback`, "POST")) }, "Roll back"),
    });

  function draw() {
    const standing = versions.items.filter((own) => !own.withdrawn).map((own) => String(own.version));
    const refs = new Set(["latest", ...aliases.items.map((own) => own.alias), ...standing, ref]);
    return [
      h("h1", {}, name),
      versionTable(),
      h(
        "div.row",
        {},
        h("button", { disabled: compared.size !== 2, onclick: compare }, "Compare the two ticked versions"),
        versions.hasMore && h("button", { key: "more", onclick: app.action(() => (count += PAGE)) }, "Show older versions"),
      ),
      h("h2", {}, "Aliases"),
      aliases.items.length ? aliasTable() : h("p.soft", {}, "Let deployments download an alias. You then promote and roll back here."),
      h(
        "form.row",
        { onsubmit: app.action(promote) },
        field("Promote version", select("version", standing, "", { required: true })),
        field("to the alias", h("input", { name: "alias", value: "production", required: true })),
        h("button", {}, "Promote"),
      ),
      h("h2", {}, "Download"),
      h("div.row", { key: "ref" }, field("Version or alias", select("ref", [...refs], ref, { onchange: choose }))),
      shown.error ? problem(shown.error) : downloads(app, name, shown.ref, shown.engines),
    ];
  }

  return { title: name, load, draw };
}
