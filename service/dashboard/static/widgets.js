// The pieces that several pages show.

import { download, query, route, token } from "./api.js";
import { h } from "./dom.js";

export const link = (texts, ...values) => "#/" + String.raw(texts, ...values.map(encodeURIComponent));
export const badge = (text, tone = text) => h(`span.badge.${tone}`, {}, text);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const empty = (...children) => h("div.card", { key: "empty" }, children);

export function select(name, choices, chosen = "", attributes = {}) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const options = pairs.map(([value, text]) => h("option", { key: value, value, selected: value === chosen }, text));
  return h("select", { name, ...attributes }, options);
}

// `columns` maps each heading to what its cell shows. On a narrow screen, a row becomes a block.
export function table(items, key, columns) {
  const cells = (item) => Object.entries(columns).map(([label, show]) => h("td", { "data-label": label }, h("div", {}, show(item))));
  const head = h("tr", {}, Object.keys(columns).map((label) => h("th", { scope: "col" }, label)));
  const rows = items.map((item) => h("tr", { key: key(item) }, cells(item)));
  return h("div.card.scroll", { key: Object.keys(columns).join() }, h("table.stacks", {}, h("thead", {}, head), h("tbody", {}, rows)));
}

export function problem(error, title = "") {
  const causes = error.blockers?.length ? error.blockers : [error];
  const lines = causes.map((cause) => [h("p", {}, cause.message), cause.hint && h("p", {}, h("b", {}, "Fix: "), cause.hint)]);
  return h("div.card.bad", { key: "problem" }, error.code && h("p", {}, title, h("code", {}, error.code)), lines);
}

export function when(time) {
  const date = new Date(time);
  return h("time", { datetime: time }, date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function verdict({ passed, measured_on }) {
  if (passed === null) return badge("not measured", "unsure");
  const where = measured_on === "engine" ? "run on a GPU" : "simulated on CPU";
  return [passed ? badge("kept its budget", "good") : badge("missed its budget", "bad"), " ", h("span.soft", {}, where)];
}

export const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`);

export function curl(path, ...words) {
  const signIn = token.get() ? ['-H "Authorization: Bearer $OCTAVO_TOKEN"'] : [];
  return ["curl", ...signIn, ...words, shellWord(new URL(path, document.baseURI).href)].join(" ");
}

export function command(text, key) {
  async function copy({ currentTarget: button }) {
    getSelection().selectAllChildren(button.previousSibling);
    // The clipboard's own API exists only on HTTPS and localhost.
    await (navigator.clipboard?.writeText(text) ?? Promise.reject()).catch(() => document.execCommand("copy"));
    button.textContent = "Copied";
  }
  return h("div.card.split.command", { key }, h("pre", {}, text), h("button", { type: "button", onclick: copy }, "Copy"));
}

export function downloads(app, name, ref, engines) {
  const version = route`models/${name}/versions/${ref}`;
  const manySegments = new Set(engines.map((engine) => engine.segment)).size > 1;
  const blocks = engines.map(({ target, segment, executed, loads_on }) => {
    const path = `${version}/engine${query({ target, segment: manySegments && segment })}`;
    const title = manySegments ? `${target}, ${segment}` : target;
    return h(
      "div",
      { key: title },
      h(
        "div.row",
        {},
        h("button.primary", { onclick: app.action(() => download(path)) }, `Download the ${title} engine`),
        executed ? badge("run on a GPU", "good") : badge("built, not run on a GPU", "unsure"),
      ),
      h("p.soft", {}, loads_on),
      command(curl(path, "-f", "-O", "-J"), "curl"),
    );
  });
  return [blocks, h("button", { key: "archive", onclick: app.action(() => download(`${version}/archive`)) }, "Download the whole version")];
}

export function readOptions(text) {
  try {
    const options = JSON.parse(text.trim() || "{}");
    if (options?.constructor === Object) return options;
    throw new Error("it is not an object");
  } catch (error) {
    throw { code: "invalid_options", message: `The options are not valid JSON: ${error.message}.`, hint: 'Write them like {"workspace": "2GiB"}.' };
  }
}
