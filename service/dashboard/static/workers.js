import { call, route } from "./api.js";
import { h } from "./dom.js";
import { badge, command, empty, link, table } from "./widgets.js";

export function workersPage() {
  let workers, targets;
  return {
    title: "Workers",
    load: async () => ([workers, targets] = await Promise.all([call(route`workers`), call(route`targets`)])),
    draw: () => [
      h("h1", {}, "Workers"),
      workers.items.length
        ? table(workers.items, (worker) => worker.id, {
            Host: (worker) => worker.host,
            Id: (worker) => h("code", {}, worker.id),
            Takes: ({ target }) => (target ? `builds for ${target}` : "all jobs; builds for rtx and local"),
            Now: ({ job }) => (job ? h("a", { href: link`jobs/${job}` }, `job ${job}`) : "idle"),
          })
        : empty("No worker is running, so jobs wait. Start one:", command("octavo worker")),
      h("h2", {}, "Targets"),
      table(targets.items, (target) => target.name, {
        Target: (target) => target.name,
        Runtime: ({ runtime, machine }) => `${runtime} ${machine?.runtime_version ?? ""}`,
        GPUs: ({ machine, compute_capabilities }) => `${machine ? `${machine.gpu}, ${machine.platform}, ` : ""}compute capability ${compute_capabilities.join(", ")}`,
        Workers: (target) => target.workers || badge("none", "unsure"),
      }),
      h("p.soft", {}, "For standard TensorRT, start a worker on a machine with the GPU that you deploy on:"),
      command("octavo worker --target NAME", "add"),
    ],
  };
}
