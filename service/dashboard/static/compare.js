import { call, route } from "./api.js";
import { h } from "./dom.js";
import { link, percent, size } from "./widgets.js";

export function comparePage(_, name, asked) {
  const refs = (asked.get("versions") ?? "").split(",").slice(0, 2);
  let sides;

  async function read(ref) {
    const version = route`models/${name}/versions/${ref}`;
    return facts(...(await Promise.all([call(version), call(`${version}/files/report.json`)])));
  }

  function draw() {
    const labels = [...new Set(sides.flatMap((side) => [...side.keys()]))];
    const rows = labels.sort((a, b) => a.startsWith("Option") - b.startsWith("Option")).map((label) => {
      const values = sides.map((side) => side.get(label) ?? "");
      const differs = new Set(values).size > 1;
      if (label.startsWith("Option") && !differs) return null;
      return h(differs ? "tr.differs" : "tr", {}, h("th.soft", { scope: "row" }, label), values.map((value) => h("td", {}, value)));
    });
    const head = h("tr", {}, h("th"), refs.map((ref) => h("th", { scope: "col" }, `Version ${ref}`)));
    return [
      h("h1", {}, h("a", { href: link`models/${name}` }, name), `: ${refs.join(" beside ")}`),
      h("p.soft", {}, "What differs is in bold. Figures from different data cannot be compared."),
      h("div.card.scroll", {}, h("table.compare", {}, h("thead", {}, head), h("tbody", {}, rows))),
    ];
  }

  return { title: `Compare ${name}`, load: async () => (sides ??= await Promise.all(refs.map(read))), draw };
}

function facts(manifest, { accuracy, calibration }) {
  const { passed, int8_share } = manifest.verdict;
  const digest = (text) => text?.slice(0, 12) ?? "none";
  const engine = ({ file, check }) => {
    const time = check?.timings.milliseconds ? `, ${check.timings.milliseconds.toPrecision(3)} ms` : "";
    return `${size(manifest.files[file].size)}, ${check ? `run on the ${check.machine.gpu}` : "built, not run on a GPU"}${time}`;
  };
  const output = (own) => `${own.summary}${own.top1 == null ? "" : `; top-1 ${percent(own.top1)}`}`;
  return new Map([
    ["Budget", { true: "kept", false: "missed", null: "not measured" }[passed]],
    ["Simulated on CPU with", accuracy.data ? `${accuracy.samples} ${accuracy.data.replace("_", "-")} samples` : "nothing"],
    ...accuracy.outputs.map((own) => [`Output ${own.name}`, output(own)]),
    ["Multiply-adds in INT8", percent(int8_share)],
    ["Float layers", String(calibration.float_layers.length)],
    ["Ranges and corrections", [calibration.method, ...calibration.corrections].filter(Boolean).join(", ") || "none"],
    ["Model's digest", digest(manifest.source.model_sha256)],
    ["Dataset's digest", digest(manifest.source.dataset_sha256)],
    ["Validation data's digest", digest(manifest.source.validation_sha256)],
    ...manifest.engines.map((own) => [`Engine ${own.target}${own.segment === "model" ? "" : `, ${own.segment}`}`, engine(own)]),
    ...flattened(manifest.options, "Option "),
  ]);
}

const flattened = (options, prefix) =>
  Object.entries(options).flatMap(([key, value]) => (value?.constructor === Object ? flattened(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]]));
