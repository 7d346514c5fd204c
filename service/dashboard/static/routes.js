// The API's routes, from its OpenAPI document.

import { call } from "./api.js";
import { h } from "./dom.js";

export function routesPage() {
  let api;
  const resolved = (schema) => (schema?.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema?.anyOf ? resolved(schema.anyOf[0]) : schema);
  const members = (body) => Object.entries(resolved(Object.values(body?.content ?? {})[0]?.schema)?.properties ?? {});

  function list(title, pairs) {
    const item = ([name, own]) => h("li", {}, h("code", {}, name), own.description && `: ${own.description}`);
    return pairs.length > 0 && [h("p.soft", {}, title), h("ul", {}, pairs.map(item))];
  }

  function operation(path, method, { summary, description, parameters = [], requestBody, responses }) {
    const [status, answer] = Object.entries(responses)[0];
    return h(
      "details.card",
      { key: method + path },
      h("summary", {}, h("code", {}, `${method.toUpperCase()} ${path}`), " ", h("span.soft", {}, summary.toLowerCase())),
      description && h("p", {}, description),
      list("Parameters", parameters.filter((own) => own.in !== "path").map((own) => [own.name, own])),
      list(`Body, as ${Object.keys(requestBody?.content ?? {})}`, members(requestBody)),
      list(`Answers ${status} with`, members(answer)),
    );
  }

  return {
    title: "API",
    load: async () => (api ??= await call("openapi.json")),
    draw: () => [
      h("h1", {}, "API"),
      h("p", {}, h("a", { href: "openapi.json" }, "openapi.json"), " has every type. Errors are application/problem+json, with a code, a message and a hint."),
      Object.entries(api.paths).map(([path, methods]) => Object.entries(methods).map((pair) => operation(path, ...pair))),
    ],
  };
}
