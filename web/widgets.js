// The widgets of H3 Pool's nodes: folding the advanced ones, room for a prompt, and the demo model's files.
import { app } from "../../scripts/app.js";
import { isOurs, promptBoxes } from "./shared.js";
import { say } from "./words.js";

const PROMPT_BOX = { width: 380, height: 120 }; // the least for a new node
const DEMO_FILE_WIDGETS = ["text_encoder", "video_vae", "audio_vae"];

// The classic canvas shows every widget, advanced or not, so this adds a row that folds them. A setting that is connected
// or differs from its default stays in view. ComfyUI's Vue nodes fold them by themselves, and share `showAdvanced`.
function foldAdvanced(node) {
  const defaults = new Map(node.widgets.filter((widget) => widget.options?.advanced).map((w) => [w.name, w.value]));
  if (!defaults.size) return;
  const inUse = new Set(); // remembered, so that a widget does not vanish under the pointer as it passes its default

  function canFold(widget) {
    if (!defaults.has(widget.name)) return false;
    const connected = node.getSlotFromWidget(widget)?.link != null;
    if (connected || widget.value !== defaults.get(widget.name)) inUse.add(widget.name);
    return !inUse.has(widget.name);
  }
  const isFolded = (widget) => !LiteGraph.vueNodesMode && !node.showAdvanced && canFold(widget);

  // Only newer front ends have the second of these.
  for (const method of ["isWidgetVisible", "isWidgetRowVisible"].filter((name) => name in node)) {
    const isVisible = node[method];
    node[method] = (widget) => isVisible.call(node, widget) && !isFolded(widget);
  }
  const getLayoutWidgets = node.getLayoutWidgets;
  node.getLayoutWidgets = () => {
    const count = node.widgets.filter(canFold).length;
    const more = count === 1 ? say("oneMoreSetting") : say("moreSettings", count);
    toggle.label = node.showAdvanced ? say("fewerSettings") : more;
    return getLayoutWidgets.call(node).filter((widget) => !isFolded(widget));
  };

  function onToggle() {
    const before = node.computeSize()[1];
    inUse.clear();
    node.showAdvanced = !node.showAdvanced;
    node.setSize([node.size[0], node.size[1] + node.computeSize()[1] - before]);
    node.setDirtyCanvas(true, true);
  }
  const toggle = node.addWidget("button", "more_settings", "", onToggle, { serialize: false, canvasOnly: true });
  toggle.serialize = false;
}

function leaveRoomForPrompts(node) {
  const boxes = promptBoxes(node);
  for (const box of boxes) box.options.getMinHeight = () => PROMPT_BOX.height;
  if (boxes.length) node.setSize([Math.max(node.size[0], PROMPT_BOX.width), node.size[1]]);
}

// The demo model has its own encoder and VAEs. Names of real files beside it would be marked as missing.
function followDemo(node) {
  const model = node.widgets.find((widget) => widget.name === "model");
  const callback = model.callback;
  model.callback = function (value, ...rest) {
    callback?.call(this, value, ...rest);
    if (value !== "demo") return;
    for (const widget of node.widgets.filter(({ name }) => DEMO_FILE_WIDGETS.includes(name))) {
      const earlier = widget.value;
      widget.value = "auto";
      node.onWidgetChanged?.(widget.name, widget.value, earlier, widget);
    }
  };
}

app.registerExtension({
  name: "H3Pool.widgets",
  nodeCreated(node) {
    if (!isOurs(node) || !node.widgets) return;
    foldAdvanced(node);
    leaveRoomForPrompts(node);
    if (node.comfyClass === "H3PoolLoad") followDemo(node);
    node.setSize([node.size[0], node.computeSize()[1]]);
  },
});
