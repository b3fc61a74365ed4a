// The commands that switch the open workflow's H3 loaders to the pool's and back. The server decides which ones, by the
// same code as `h3-pool convert`.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { say } from "./words.js";

const TOAST_MS = 6000;

// A toast without a lifetime stays until it is closed.
const toast = (severity, summary, detail, life) => app.extensionManager.toast.add({ severity, summary, detail, life });
const openWorkflowsHistory = () => app.extensionManager.workflow.activeWorkflow.changeTracker;

async function askServer(workflow, back) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(workflow) };
  const response = await api.fetchApi(`/h3_pool/convert${back ? "?back" : ""}`, request);
  if (response.status === 400) throw new Error((await response.json()).error);
  if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
  return response.json();
}

function report({ switched, left, already }, back) {
  if (switched.length) {
    toast("success", say(back ? "switchedToStock" : "switchedToPool", switched.length), say("undoHint"), TOAST_MS);
  } else if (!left.length) {
    toast("info", say("nothingSwitched"), say(already ? "alreadySwitched" : "noLoaders"), TOAST_MS);
  }
  for (const { node, remark } of switched) if (remark) toast("warn", say("loaderRemark", node), remark);
  for (const { node, file, remark } of left) toast("warn", say("loaderLeft", node), `${file}: ${remark}`);
}

export async function switchLoaders({ back }) {
  try {
    const history = openWorkflowsHistory();
    history.captureCanvasState();
    const before = history.activeState;
    const result = await askServer(before, back);
    if (history !== openWorkflowsHistory() || history.activeState !== before) throw new Error(say("changedMeanwhile"));
    if (result.switched.length) {
      // Loading it as a step to redo keeps the tab, the view and the open subgraph, and leaves one step to undo.
      history.redoQueue.splice(0, Infinity, result.workflow);
      await history.redo();
    }
    report(result, back);
  } catch (error) {
    toast("error", say("switchFailed"), error.message);
  }
}

const commands = [
  { id: "H3Pool.SwitchToPool", label: "Switch H3 loaders to H3 Pool", function: () => switchLoaders({ back: false }) },
  { id: "H3Pool.SwitchBack", label: "Switch H3 loaders back", function: () => switchLoaders({ back: true }) },
];

app.registerExtension({
  name: "H3Pool.switch",
  commands,
  menuCommands: [{ path: ["H3 Pool"], commands: commands.map((command) => command.id) }],
});
