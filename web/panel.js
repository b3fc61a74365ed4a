// The pool panel. Everything that comes from the server is set as text, never as HTML.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { words } from "./words.js";

const POLL_MS = 500;

const say = (key, ...values) => {
  const language = app.extensionManager.setting.get("Comfy.Locale")?.startsWith("zh") ? "zh" : "en";
  return (words[language][key] ?? key).replace(/\{(\d)\}/g, (_, index) => values[index]);
};

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);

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
    capacity && element("div", "h3-dim", say("memory", gib(used), gib(capacity), gib(weights))),
  );
}

function lastRun({ seconds = {}, last_run: run }) {
  const stages = ["start", "encode", "load", "sample", "decode"].filter((stage) => stage in seconds);
  const cached = new Set(run?.cached_steps);
  const steps = Array.from({ length: cached.size && cached.size + run.computed_steps.length }, (_, step) =>
    element("i", cached.has(step) ? "h3-cached" : ""),
  );
  return section(
    "last",
    ...stages.map((stage) => row(say(`stage.${stage}`), duration(seconds[stage]))),
    cached.size && row(say("cached"), say("cachedOf", cached.size, steps.length, Math.round(100 * run.blocks_saved))),
    cached.size && element("div", "h3-steps", ...steps),
    run?.restarts && row(say("restarts"), String(run.restarts)),
  );
}

const sections = (status) =>
  [
    now(status),
    section("problem", status.problem && element("pre", "", status.problem)),
    section("workers", ...status.workers.map(worker)),
    section("setup", ...["layout", "attention", "transport"].map((name) => row(say(name), status[name]))),
    lastRun(status),
  ].filter(Boolean);

function mount(container) {
  const body = element("div", "h3-body");
  const stop = element("button", "h3-stop");
  const panel = element("div", "h3-pool-panel", element("h2", "", "H3 Pool"), body, stop);
  let shown = "";

  async function show(route, options) {
    let status;
    try {
      status = await (await api.fetchApi(`/h3_pool/${route}`, options)).json();
    } catch {
      status = { state: "unreachable", workers: [] };
    }
    const latest = JSON.stringify([status, say("stop")]);
    const selecting = !getSelection().isCollapsed && body.contains(getSelection().anchorNode); // to copy an error
    if (latest === shown || selecting) return;
    shown = latest;
    body.replaceChildren(...sections(status));
    stop.textContent = say("stop");
    stop.title = say("stopHelp");
    stop.disabled = ["stopped", "unreachable"].includes(status.state);
  }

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
