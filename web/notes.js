// Text on nodes: what H3 Pool's nodes report, such as the clip's size, and the pool's warnings on any node.
//
// A node keeps its notes until it runs again, so they stay while ComfyUI serves it from its cache. The node grows to fit
// them, and is saved at its size without them.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, isOurs, promptBoxes } from "./shared.js";
import { say } from "./words.js";

const FRONT_ENDS_TEXT_WIDGET = "$$node-text-preview"; // it takes its room from the prompt box, and cuts off long texts
const MARGIN = 6;
const MOST_WARNINGS = 8; // on one node; the console has them all

const notesByWorkflow = new Map(); // workflow ID → node ID in a run, like "105:14" → { text, warnings }
const views = new WeakMap(); // node → the function that shows notes on it
const badged = new WeakSet();

function notesOf(workflowId = app.rootGraph.id) {
  if (!notesByWorkflow.has(workflowId)) notesByWorkflow.set(workflowId, new Map());
  return notesByWorkflow.get(workflowId);
}

// Return the subgraph nodes around a node, and then the node. The list is empty if the open workflow lacks it.
function pathTo(runId) {
  const path = [];
  let graph = app.rootGraph;
  for (const id of runId.split(":")) {
    const node = graph?.getNodeById(id);
    if (!node) return [];
    path.push(node);
    graph = node.subgraph;
  }
  return path;
}

export function warningsOfOpenWorkflow() {
  return [...notesOf()].flatMap(([runId, { warnings }]) => {
    const node = pathTo(runId).at(-1);
    return node ? warnings.map((text) => ({ runId, title: node.title, text })) : [];
  });
}

// The front end mounts a widget's element only while it is in view, so a copy is measured.
function heightAt(box, width) {
  const copy = element("div", "h3-notes", ...box.cloneNode(true).children);
  copy.style.cssText = `position: absolute; visibility: hidden; width: ${width - 2 * MARGIN}px`;
  document.body.append(copy);
  const height = copy.offsetHeight;
  copy.remove();
  return height + 2 * MARGIN;
}

function addView(node) {
  const box = element("div", "h3-notes");
  let width = 0;
  let height = 0;
  const currentHeight = () => {
    if (width !== node.size[0]) {
      width = node.size[0];
      height = box.childElementCount ? heightAt(box, width) : 0;
    }
    return height;
  };
  const options = { getMinHeight: currentHeight, getMaxHeight: currentHeight, margin: MARGIN, hideOnZoom: false };
  const widget = node.addDOMWidget("h3_pool_notes", "h3_pool_notes", box, { ...options, serialize: false });
  widget.serialize = false;

  let growth = 0;
  const onSerialize = node.onSerialize;
  node.onSerialize = function (saved) {
    onSerialize?.call(this, saved);
    saved.size = [saved.size[0], saved.size[1] - growth];
  };

  return ({ text, warnings }) => {
    const lines = warnings.map((warning) => element("p", "h3-warning", warning));
    box.replaceChildren(...(text ? [element("p", "", text)] : []), ...lines);
    width = 0; // so that it is measured again
    const ownHeight = node.size[1] - growth;
    // Spare room is used first, unless a prompt box fills it.
    growth = promptBoxes(node).length ? currentHeight() : Math.max(0, node.computeSize()[1] - ownHeight);
    node.setSize([node.size[0], ownHeight + growth]);
  };
}

// A subgraph's node can hold no widget of ours, so it counts the warnings inside it on a badge.
function addBadge(subgraphNode, runId) {
  badged.add(subgraphNode);
  subgraphNode.badges.push(() => {
    const count = warningsOfOpenWorkflow().filter((warning) => warning.runId.startsWith(`${runId}:`)).length;
    return new LGraphBadge({ text: count ? say("warningsInside", count) : "", fgColor: "#000", bgColor: "#f59e0b" });
  });
}

function show(runId) {
  const notes = notesOf().get(runId);
  const path = pathTo(runId);
  const node = path.pop();
  if (!node || node.subgraph) return;
  if (notes && !views.has(node)) views.set(node, addView(node));
  views.get(node)?.(notes ?? { warnings: [] });
  for (const [depth, subgraphNode] of path.entries()) {
    if (!badged.has(subgraphNode)) addBadge(subgraphNode, runId.split(":", depth + 1).join(":"));
  }
  app.canvas.setDirty(true, true);
}

function onWarning({ detail: { workflow, node: runId, text } }) {
  const notes = notesOf(workflow ?? undefined);
  const earlier = notes.get(runId) ?? { warnings: [] };
  notes.set(runId, { ...earlier, warnings: [...new Set([...earlier.warnings, text])].slice(0, MOST_WARNINGS) });
  show(runId);
}

function onText({ detail: { nodeId: runId, text: escaped } }) {
  const node = pathTo(runId).at(-1);
  if (!node || !isOurs(node)) return;
  const text = escaped.replace(/&#(\d+);/g, (_, code) => String.fromCodePoint(code));
  const size = [...node.size];
  // This runs after the front end's own listener, whichever was added first.
  queueMicrotask(() => {
    const duplicate = node.widgets?.find((widget) => widget.name === FRONT_ENDS_TEXT_WIDGET);
    if (duplicate) node.removeWidget(duplicate);
    node.setSize(size);
    notesOf().set(runId, { warnings: [], ...notesOf().get(runId), text });
    show(runId);
  });
}

function onExecuting({ detail }) {
  const runId = String(detail);
  if (notesOf().delete(runId)) show(runId);
}

app.registerExtension({
  name: "H3Pool.notes",
  setup() {
    api.addEventListener("h3_pool.warning", onWarning);
    api.addEventListener("progress_text", onText);
    api.addEventListener("executing", onExecuting);
  },
  // Undo and a change of tab make every node anew.
  afterConfigureGraph() {
    for (const runId of notesOf().keys()) show(runId);
  },
});
