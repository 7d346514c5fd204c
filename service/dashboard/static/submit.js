import { call, route, upload } from "./api.js";
import { h } from "./dom.js";
import { command, curl, field, link, readOptions, select, shellWord, size } from "./widgets.js";

const FILES = {
  model: ["Model", "ONNX, a frozen graph, Keras, or a SavedModel as zip or tar"],
  dataset: ["Dataset", "An .npz, a TFRecord file, or a zip or tar of pictures"],
  validation: ["Validation data, optional", "Without it, a quarter is held out"],
  cache: ["Cache, optional", "A calibration cache, whose ranges are then used"],
};
// The first of each is the server's default.
const CHOICES = {
  precision: ["Precision", "int8", "int8-weights", "fp16", "fp32"],
  "calibration.method": ["Ranges", "entropy", "auto", "mse", "percentile", "minmax"],
  "accuracy.mode": ["On a missed budget", "repair", "enforce", "report", "off"],
  preprocess: ["Scaling of pictures", "none", "imagenet", "inception", "unit", "caffe", "yolo", "raw"],
};
const NUMBERS = {
  "accuracy.max_drop": ["Largest drop in accuracy", { placeholder: "0.01", min: 0, max: 1, step: "any" }],
  max_batch_size: ["Largest batch", { placeholder: "8, or the model's own", min: 1 }],
};

export function submitPage(app) {
  let targets, sending, sent, over;
  const form = () => document.querySelector("form.submit");

  async function submit() {
    const { elements } = form();
    const data = new FormData();
    data.set("name", elements.name.value.trim());
    data.set("options", JSON.stringify(optionsOf(elements)));
    for (const [name, file] of filesOf(elements)) data.set(name, file);
    sent = [0, 1];
    sending = upload(route`jobs`, data, (...amounts) => ((sent = amounts), app.draw()));
    app.draw();
    const job = await sending.done.finally(() => (sending = null));
    if (job && form()) location.hash = link`jobs/${job.id}`;
  }

  function nameAfterModel() {
    const { name, model } = form().elements;
    name.value ||= model.files[0]?.name.replace(/\.[^.]*$/, "").replace(/[^A-Za-z0-9._-]+/g, "-").replace(/^[._-]+/, "") ?? "";
    app.draw();
  }

  const dropBox = ([name, [label, note]], at) =>
    h(
      `label.card.drop${over === name ? ".over" : ""}`,
      {
        key: name,
        ondragover: () => over !== name && ((over = name), app.draw()),
        ondragleave: () => ((over = null), app.draw()),
        ondrop: app.action((box, { dataTransfer }) => {
          over = null;
          if (dataTransfer.files.length !== 1 || dataTransfer.items[0].webkitGetAsEntry()?.isDirectory) {
            throw { message: `${label} takes one file.`, hint: "Pack a folder as a zip or tar, or use `octavo submit`." };
          }
          box.querySelector("input").files = dataTransfer.files;
          nameAfterModel();
        }),
      },
      h("b", {}, label),
      h("input", { name, type: "file", required: at < 2, onchange: nameAfterModel }),
      h("span.soft", {}, note),
    );

  return {
    title: "Submit",
    load: async () => (targets ??= (await call(route`targets`)).items),
    draw: () => [
      h("h1", {}, "Submit a model"),
      h(
        "form.submit",
        { onsubmit: app.action(submit), oninput: app.draw },
        h("p.soft", {}, "Drop each file on its box, or choose it."),
        h("div.grid", {}, Object.entries(FILES).map(dropBox)),
        h(
          "div.grid",
          {},
          field("Name", h("input", { name: "name", required: true, autocomplete: "off" })),
          Object.entries(CHOICES).map(([name, [label, usual, ...others]]) => field(label, select(name, [["", usual], ...others]))),
          Object.entries(NUMBERS).map(([name, [label, limits]]) => field(label, h("input", { name, type: "number", ...limits }))),
        ),
        h(
          "fieldset",
          {},
          h("legend", {}, "Targets. With none, the worker's own GPU if it has one, else rtx."),
          h("div.row", {}, targets.map(({ name }) => h("label", {}, h("input", { type: "checkbox", name: "targets", value: name }), ` ${name}`))),
        ),
        field("More options, as JSON", h("textarea", { name: "more", rows: 2, spellcheck: "false", placeholder: '{"outputs": ["scores"]}' })),
        h(
          "div.row",
          {},
          h("button.primary", { disabled: Boolean(sending) }, "Submit"),
          sending && h("button", { key: "stop", type: "button", onclick: sending.stop }, "Stop the upload"),
          sending && h("span", { role: "status" }, sent[0] < sent[1] ? `Sent ${size(sent[0])} of ${size(sent[1])}` : "Storing it"),
        ),
        sending && h("progress", { "aria-label": "Upload", value: sent[0], max: sent[1] }),
      ),
      h("h2", {}, "The same from a shell"),
      command(asCurl(form()?.elements), "curl"),
    ],
  };
}

const filesOf = (elements) => Object.keys(FILES).flatMap((name) => [...elements[name].files].map((file) => [name, file]));

function optionsOf(elements) {
  const options = readOptions(elements.more.value);
  for (const name of Object.keys({ ...CHOICES, ...NUMBERS }).filter((name) => elements[name].value)) {
    const [outer, inner] = name.split(".");
    const value = name in NUMBERS ? Number(elements[name].value) : elements[name].value;
    if (inner) options[outer] = { ...options[outer], [inner]: value };
    else options[outer] = outer === "preprocess" && options[outer]?.constructor === Object ? { preset: value, ...options[outer] } : value;
  }
  const targets = [...elements.targets].filter((box) => box.checked).map((box) => box.value);
  return targets.length ? { ...options, targets } : options;
}

function asCurl(elements) {
  const names = { model: "model.onnx", dataset: "calibration.npz" };
  let options = "{}";
  try {
    for (const [name, file] of elements ? filesOf(elements) : []) names[name] = file.name;
    if (elements) options = JSON.stringify(optionsOf(elements));
  } catch (error) {
    return `# ${error.message}`;
  }
  // curl gives commas, semicolons and quotes in a file's name a meaning of its own.
  const file = (name) => (/^[\w.][\w.-]*$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
  return curl(
    route`jobs`,
    `--form-string ${shellWord(`name=${elements?.name.value.trim() || "my-model"}`)}`,
    ...Object.entries(names).map(([name, given]) => `-F ${shellWord(`${name}=@${file(given)}`)}`),
    ...(options === "{}" ? [] : [`--form-string ${shellWord(`options=${options}`)}`]),
  );
}
