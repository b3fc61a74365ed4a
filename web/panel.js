// The pool panel. Everything that comes from the server is set as text, never as HTML.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./shared.js";
import { warningsOfOpenWorkflow } from "./notes.js";
import { switchLoaders } from "./switch.js";
import { say } from "./words.js";

const POLL_MS = 500;

function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  if (bytes >= 2 ** 20) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return bytes ? `${Math.ceil(bytes / 2 ** 10)} KiB` : "0";
}

function duration(seconds) {
  if (seconds < 59.5) return say("seconds", seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0));
  const whole = Math.round(seconds);
  return say("minutes", Math.floor(whole / 60), whole % 60);
}

function bar(share) {
  const filled = element("div", "");
  filled.style.width = `${100 * Math.min(1, share)}%`;
  return element("div", "h3-bar", filled);
}

const row = (name, value) => value && element("div", "h3-row", element("span", "h3-dim", name), element("span", "", value));
const section = (name, ...rows) =>
  rows.some(Boolean) && element("section", `h3-${name}`, element("h3", "", say(name)), ...rows);

function now({ state, progress }) {
  const count = progress && say(state === "decode" ? "frameOf" : "stepOf", progress.done, progress.total);
  const timed = progress?.pace != null;
  return section(
    "now",
    element("div", "h3-row", element("b", "h3-state", say(`state.${state}`)), count),
    progress && bar(progress.done / progress.total),
    timed && state === "sample" && row(say("pace"), duration(progress.pace)),
    timed && row(say("left"), duration(progress.left)),
    state === "stopped" && element("p", "h3-dim", say("hint")),
  );
}

function worker({ device, model, state, used, weights, capacity }) {
  return element(
    "div",
    "h3-worker",
    element("div", "h3-row", element("b", "", device), element("span", `h3-is-${state}`, say(`worker.${state}`))),
    model && model.toLowerCase() !== device && element("div", "h3-dim", model),
    capacity && bar(used / capacity),
    capacity && element("div", "h3-dim", say("memory", size(used), size(capacity), size(weights))),
  );
}

// A problem's message ends with its remedy, which no longer applies once new workers have taken over.
function lostWorkers({ problem, outcome }) {
  if (!problem) return null;
  if (outcome === "failed" || !outcome) return section("problem", element("pre", "", problem));
  const [cause] = problem.split(/(?<=\.)\s/);
  return section("recovered", element("pre", "", cause));
}

// Several nodes may give the same warning. It is listed once, under the first of them.
function warningList(warnings) {
  const distinct = warnings.filter(({ text }, index) => warnings.findIndex((other) => other.text === text) === index);
  const lines = distinct.map(({ title, text }) => element("p", "", element("b", "", `${title}: `), text));
  return section("warnings", ...lines);
}

function lastRun({ outcome, seconds = {}, last_run: run }) {
  const stages = ["start", "encode", "load", "sample", "decode"].filter((stage) => stage in seconds);
  const cached = new Set(run?.cached_steps);
  const steps = Array.from({ length: cached.size && cached.size + run.computed_steps.length }, (_, step) =>
    element("i", cached.has(step) ? "h3-cached" : ""),
  );
  return section(
    "last",
    outcome && row(say("outcome"), element("b", `h3-is-${outcome}`, say(`outcome.${outcome}`))),
    ...stages.map((stage) => row(say(`stage.${stage}`), duration(seconds[stage]))),
    cached.size && row(say("cached"), say("cachedOf", cached.size, steps.length, Math.round(100 * run.blocks_saved))),
    cached.size && element("div", "h3-steps", ...steps),
    run?.restarts && row(say("restarts"), String(run.restarts)),
  );
}

const sections = (status, warnings) =>
  [
    now(status),
    lostWorkers(status),
    warningList(warnings),
    section("workers", ...status.workers.map(worker)),
    section("setup", ...["layout", "attention", "transport"].map((name) => row(say(name), status[name]))),
    lastRun(status),
  ].filter(Boolean);

function mount(container) {
  const body = element("div", "h3-body");
  const stop = element("button", "h3-stop");
  const heading = element("h3", "");
  const toPool = element("button", "h3-to-pool");
  const toStock = element("button", "h3-to-stock");
  const workflow = element("section", "", heading, toPool, toStock);
  const panel = element("div", "h3-pool-panel", element("h2", "", "H3 Pool"), workflow, body, stop);
  let shown = "";

  async function show(route, options) {
    let status;
    try {
      status = await (await api.fetchApi(`/h3_pool/${route}`, options)).json();
    } catch {
      status = { state: "unreachable", workers: [] };
    }
    const warnings = warningsOfOpenWorkflow();
    const latest = JSON.stringify([status, warnings, say("stop")]);
    const selecting = !getSelection().isCollapsed && body.contains(getSelection().anchorNode); // to copy an error
    if (latest === shown || selecting) return;
    shown = latest;
    body.replaceChildren(...sections(status, warnings));
    heading.textContent = say("workflow");
    toPool.textContent = say("toPool");
    toStock.textContent = say("toStock");
    stop.textContent = say("stop");
    stop.title = say("stopHelp");
    stop.disabled = ["stopped", "unreachable"].includes(status.state) && status.outcome !== "running";
  }

  toPool.onclick = () => switchLoaders({ back: false });
  toStock.onclick = () => switchLoaders({ back: true });
  stop.onclick = () => show("stop", { method: "POST" });
  container.replaceChildren(panel);
  (async () => {
    do {
      if (!document.hidden) await show("status");
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    } while (panel.isConnected);
  })();
}

app.registerExtension({
  name: "H3Pool.panel",
  setup() {
    const style = Object.assign(document.createElement("link"), { rel: "stylesheet" });
    style.href = new URL("panel.css", import.meta.url);
    document.head.append(style);
    const tab = { id: "h3-pool", type: "custom", icon: "pi pi-server", title: "H3 Pool", tooltip: "H3 Pool" };
    app.extensionManager.registerSidebarTab({ ...tab, render: mount });
  },
});
