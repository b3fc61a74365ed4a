"""The templates, the commands, the nodes' extras and the panel in ComfyUI's own front end."""

import io
import json
import os
import re
import uuid
from urllib.parse import quote

import pytest
import torch
from PIL import Image

from h3_core import Clip
from support import ROOT, browser, official
from support.canvas import Canvas
from support.host import PACK_FOLDER
from support.media import tone, write_media
from support.workers import alive, eventually

NAMES = sorted(path.stem for path in (ROOT / "workflows" / "api").glob("*.json"))
SAVED_VIDEO = "[...document.querySelectorAll('video[src*=output]')].find((video) => video.readyState >= 2)"
PREVIEW_SHOWN = "app.graph.nodes.some((node) => /Sampler|Film/.test(node.type) && node.imgs?.length)"
PROMPT_BOX_HEIGHT = "node.widgets.find((widget) => widget.name == 'prompt').computedHeight"

# What makes any template a quick run of the demo model. Its clip is upright, which makes the tallest video preview.
# The odd width and length each draw a warning.
SMALL = {"model": "demo", "devices": "cpu,cpu", "attention": "auto", "tensor": 0, "ulysses": 0, "steps": 2}
SMALL |= {"aspect_ratio": "auto", "short_edge": 0, "seconds": 0}
SIZE = {"width": 60, "height": 96, "frames": 4}


@pytest.fixture(scope="module")
def page(comfy):
    inputs = comfy.base / "input"  # the media that the templates name
    for name in ("clip.mp4", "pose.mp4"):
        Clip(torch.rand(22, 96, 64, 3), torch.zeros(2, 29_600), None, {}).save(inputs / name)
    write_media(inputs / "voice.wav", sound=tone(48_000, 0.2)[None])
    Image.new("RGB", (64, 96), "white").save(inputs / "mask.png")
    with browser.opened(comfy) as page:
        yield page


@pytest.fixture(scope="module")
def canvas(page):
    return Canvas(page)


@pytest.fixture
def panel(page):
    if not page.locator(".h3-pool-panel").count():
        page.click(browser.PANEL_TAB)
    return page.locator(".h3-pool-panel")


def template(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_bytes())


def keep_screenshot(page, name):
    if folder := os.environ.get("H3_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def shrink(graph):
    continues = any(node["class_type"] in ("H3PoolContinue", "H3PoolFilm") for node in graph.values())
    for node in graph.values():
        inputs = node["inputs"]
        widgets = {name for name, value in inputs.items() if not isinstance(value, list)}
        inputs |= {name: value for name, value in SMALL.items() if name in widgets}
        if node["class_type"] == "H3PoolEncode":
            inputs["short_edge"] = 64
        for name in inputs.keys() & {"prompt", "shots"}:
            inputs[name] += f" {uuid.uuid4()}"  # so that ComfyUI's cache skips no node
            if "latent" not in inputs:  # which would set the size itself
                inputs |= SIZE
            if continues or inputs["still"]:
                inputs["frames"] = 39 if continues else 0  # longer than the overlap, or no length at all


def defaults(schema):
    options = schema["input"]["required"] | schema["input"].get("optional", {})
    return {name: spec[1]["default"] for name, spec in options.items() if len(spec) > 1 and "default" in spec[1]}


@pytest.fixture(scope="module")
def with_defaults(comfy):
    schemas = comfy.call("/object_info")

    def fill(graph):
        return {
            node_id: (node["class_type"], defaults(schemas[node["class_type"]]) | node["inputs"])
            for node_id, node in graph.items()
        }

    return fill


@pytest.mark.parametrize("name", NAMES)
def test_a_template_matches_its_api_twin_and_is_tidy_before_and_after_a_run(comfy, page, canvas, with_defaults, name):
    served = comfy.call(f"/api/workflow_templates/{quote(PACK_FOLDER)}/{name}.json")
    twin = json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_bytes())
    canvas.open(served)
    assert with_defaults(canvas.prompt()) == with_defaults(twin)
    files = {v for own in twin.values() for v in own["inputs"].values() if str(v).endswith(".safetensors")}
    links = [model for node in served["nodes"] for model in node["properties"].get("models", ())]
    assert files == {own["name"] for own in links if own["url"].endswith(f"/{own['name']}")}
    assert not canvas.overlaps()
    assert not page.evaluate("app.canvas.low_quality"), "It opens so small that ComfyUI leaves out the nodes' texts."

    canvas.run(shrink)
    page.wait_for_function(PREVIEW_SHOWN)
    if any(node["class_type"] == "SaveVideo" for node in twin.values()):
        page.wait_for_function(SAVED_VIDEO)
    overlaps, cut_off = canvas.overlaps(), canvas.cut_off()
    keep_screenshot(page, name)
    assert not overlaps and not cut_off


def test_a_released_workflow_opens_with_the_defaults_of_newer_inputs_whatever_was_open_before(canvas, with_defaults):
    released_nodes = json.loads((ROOT / "tests" / "released" / "workflows_ui.json").read_bytes())["text_to_video"]
    released_graph = json.loads((ROOT / "tests" / "released" / "workflows_api.json").read_bytes())["text_to_video"]
    workflow = template("text_to_video")
    for node in workflow["nodes"]:
        if saved := released_nodes.get(str(node["id"])):
            node["widgets_values"] = saved["widgets_values"]
    canvas.open(template("still"))  # its Text Encode has the same ID, and a newer input turned on
    canvas.open(workflow)
    assert with_defaults(canvas.prompt()) == with_defaults(released_graph)


def test_every_template_has_a_small_square_picture_on_its_card(comfy):
    assert sorted(comfy.call("/workflow_templates")[PACK_FOLDER]) == NAMES
    pictures = [comfy.read(f"/api/workflow_templates/{quote(PACK_FOLDER)}/{name}.jpg") for name in NAMES]
    assert len(set(pictures)) == len(NAMES) and max(map(len, pictures)) < 25_000
    assert {Image.open(io.BytesIO(picture)).size for picture in pictures} == {(400, 400)}


def test_the_menu_switches_a_template_with_a_subgraph_which_then_runs_and_undo_and_the_panel_switch_it_back(
    comfy, page, canvas, panel
):
    def loaders():
        return {node["class_type"] for node in canvas.prompt().values() if node["class_type"].endswith("Loader")}

    def press(keys, expected):
        page.locator("#graph-canvas").press(keys)
        assert eventually(lambda: loaders() == expected)

    stock = {"UNETLoader", "CLIPLoader", "VAELoader"}
    pooled = {f"H3Pool{name}" for name in stock}
    canvas.open(official.ui("video_minimax_h3_t2v"))
    canvas.set(140, noise_seed=5)  # a promoted widget, whose change must survive
    original = canvas.prompt()
    tabs = page.evaluate("app.extensionManager.workflow.openWorkflows.length")

    page.click(browser.MAIN_MENU)
    page.get_by_role("menuitem", name="H3 Pool", exact=True).hover()
    page.get_by_text("Switch H3 loaders to H3 Pool").click()
    page.get_by_text("Loaders switched to the pool: 4", exact=True).wait_for()
    assert loaders() == pooled and page.evaluate("app.extensionManager.workflow.openWorkflows.length") == tabs
    switched = canvas.prompt()
    assert switched.keys() == original.keys() and switched["140:129"]["inputs"]["noise_seed"] == 5
    assert all(switched[key]["inputs"].items() >= node["inputs"].items() for key, node in original.items())

    press("Control+z", stock)
    assert canvas.prompt() == original
    press("Control+y", pooled)
    panel.locator(".h3-to-stock").click()
    page.get_by_text("Loaders switched back: 4", exact=True).wait_for()
    assert canvas.prompt() == original
    press("Control+z", pooled)

    lora = comfy.call("/models/loras")[0]  # ComfyUI checks its name, though the template's Turbo switch is off
    canvas.set(140, unet_name="demo", clip_name="demo", vae_name="demo_video", vae_name_1="demo_audio", lora_name=lora)
    canvas.set(140, value_1=0.2)  # seconds
    canvas.set("140:127", devices="cpu,cpu")
    canvas.set("140:137", value=2)  # steps
    canvas.set(115, megapixels=0.1)
    canvas.run()
    page.wait_for_function(SAVED_VIDEO)
    keep_screenshot(page, "official")
    status = comfy.call("/h3_pool/status")
    assert len(status["workers"]) == 2 and status["seconds"].keys() >= {"encode", "load", "sample", "decode"}
    # A warning inside a subgraph shows on its own node, on the subgraph's badge and in the panel.
    assert any("is a toy" in line for line in canvas.notes("140:127"))
    assert any("Warnings inside" in text for text in canvas.on(140, "node.badges.map((badge) => badge().text)"))
    panel.get_by_text("is a toy").wait_for()  # once, though all four loaders say it


def test_the_official_templates_in_api_form_are_what_the_front_end_queues(canvas):
    """This checks the reader of subgraphs, and the graphs that other tests run without a browser."""
    canvas.open(official.ui("video_minimax_h3_i2v"))
    queued = {key: {"class_type": own["class_type"], "inputs": own["inputs"]} for key, own in canvas.prompt().items()}
    expected = official.api("video_minimax_h3_i2v")
    assert queued.keys() == expected.keys()
    for key, node in queued.items():  # a newer host gives some nodes further inputs
        assert node["inputs"].items() <= expected[key]["inputs"].items(), key


def test_switching_says_when_there_is_nothing_to_switch_and_what_it_left(page, canvas, panel):
    canvas.open(template("demo"))
    panel.locator(".h3-to-pool").click()
    page.get_by_text("no loader of H3's files").wait_for()
    name = "<b>taeh3</b>/h3_light_vae.safetensors"
    canvas.open({"version": 0.4, "links": [], "nodes": [{"id": 1, "type": "VAELoader", "widgets_values": [name]}]})
    panel.locator(".h3-to-pool").click()
    page.get_by_text(f"{name}: The pool runs only H3's own VAEs").wait_for()
    page.evaluate("app.extensionManager.toast.removeAll()")


def test_notes_stay_while_a_node_is_cached_and_leave_a_new_prompt_box_its_size(page, canvas):
    canvas.open(template("demo"))
    new = page.evaluate("""() => {
        const [load, old, sampler] = [1, 2, 3].map((id) => app.graph.getNodeById(id));
        const node = LiteGraph.createNode("H3PoolTextEncode");
        node.pos = [...old.pos];
        app.graph.remove(old);
        app.graph.add(node);
        load.connect(0, node, 0);
        node.connect(0, sampler, 1);
        node.connect(1, sampler, 2);
        return node.id;
    }""")
    canvas.set(new, prompt=str(uuid.uuid4()), width=64, height=64, frames=4)
    canvas.draw()
    box, saved_size = canvas.on(new, PROMPT_BOX_HEIGHT), canvas.on(new, "node.serialize().size")
    canvas.run()
    size, warning = canvas.notes(new)
    assert size.startswith("64x64, 5 frames") and "4 becomes 5" in warning
    assert not canvas.cut_off() and canvas.on(new, PROMPT_BOX_HEIGHT) == pytest.approx(box, abs=4) and box >= 100
    assert canvas.on(new, "node.serialize().size") == saved_size

    canvas.set(3, seed=2)
    canvas.run()
    canvas.open(page.evaluate("app.graph.serialize()"))  # as undo and a change of tab do
    assert canvas.notes(new) == [size, warning]
    canvas.set(new, frames=5)
    canvas.run()
    assert canvas.notes(new) == [size]


def test_load_h3_folds_the_settings_that_are_at_their_defaults_and_demo_drops_the_real_files(page, canvas):
    canvas.open(template("fast_text_to_video"))
    files = ["text_encoder", "video_vae", "audio_vae"]
    assert canvas.visible_widgets(1) == ["model", *files, "devices", "attention", "more_settings"]
    height = canvas.on(1, "node.size[1]")
    assert eventually(lambda: canvas.on(1, "node.has_errors"))  # the real files are missing
    canvas.set(1, model="demo")
    assert [canvas.prompt()["1"]["inputs"][name] for name in files] == ["auto"] * 3
    assert eventually(lambda: not canvas.on(1, "node.has_errors"))

    canvas.click(1, "more_settings")
    assert canvas.visible_widgets(1) == canvas.on(1, "node.widgets.map((widget) => widget.name)")
    assert canvas.on(1, "node.size[1]") > height + 200
    canvas.click(1, "more_settings")
    assert canvas.visible_widgets(1) == ["model", "devices", "attention", "more_settings"]
    assert "more_settings" not in canvas.prompt()["1"]["inputs"]


def test_the_demo_runs_to_a_playable_video_while_the_panel_follows_and_then_stops_the_pool(comfy, page, canvas, panel):
    canvas.open(template("demo"))
    canvas.set(3, steps=40)
    page.evaluate("""() => {
        window.seen = [];
        const panel = document.querySelector(".h3-pool-panel");
        new MutationObserver(() => seen.push(panel.innerText)).observe(panel, { childList: true, subtree: true });
    }""")
    canvas.queue()
    page.wait_for_function(
        "seen.some((text) => /Sampling\\s+[1-9]\\d* of 40 steps\\s+Time per step[^]*Time left/.test(text))"
    )
    keep_screenshot(page, "running")
    page.wait_for_function(SAVED_VIDEO)
    played = page.locator("video").evaluate("""async (video) => {
        video.muted = true;
        await video.play();
        await new Promise((resolve) => video.addEventListener("timeupdate", resolve));
        return [video.videoWidth, video.videoHeight, video.duration];
    }""")
    assert played == pytest.approx([320, 192, 39 / 24], abs=0.05)
    panel.get_by_text("Finished").wait_for()
    keep_screenshot(page, "finished")
    text = panel.inner_text()
    assert all(word in text for word in ("Ready", "Layout", "Attention", "gloo", "Encode", "Sample", "Decode"))
    assert re.search(r"GiB; weights [1-9]\d* MiB", text)
    workers = [worker["pid"] for worker in comfy.call("/h3_pool/status")["workers"]]
    assert panel.locator(".h3-worker").count() == len(workers) == 2 and all(map(alive, workers))
    panel.locator(".h3-stop").click()
    panel.get_by_text("Stopped", exact=True).wait_for()
    assert eventually(lambda: not any(map(alive, workers))) and panel.locator(".h3-stop").is_disabled()


def test_the_stop_button_ends_a_prompt_that_is_in_another_packs_node(comfy, page, panel, workflow, tmp_path):
    comfy.call("/h3_pool/stop", {})
    graph = workflow("demo", TextEncode={"prompt": str(uuid.uuid4()), "h3": ["wait", 0]})
    graph["wait"] = {"class_type": "TestWait", "inputs": {"value": ["1", 0], "path": str(tmp_path / "go")}}

    def stop(event):
        if event["type"] == "executing" and event["data"]["node"] == "wait":
            try:
                panel.get_by_text("Running").wait_for()
                with page.expect_response("**/h3_pool/stop"):
                    panel.locator(".h3-stop").click()
            finally:
                (tmp_path / "go").touch()

    assert comfy.queue(graph, stop).ending == "execution_interrupted"
    panel.get_by_text("Cancelled").wait_for()
    assert comfy.call("/h3_pool/status")["state"] == "stopped"


def test_the_panel_drops_the_remedy_once_lost_workers_are_replaced(page, panel):
    status = {"state": "idle", "workers": [], "outcome": "finished"}
    status["problem"] = "Rank 1 (cuda:1) is gone (SIGKILL). Run again to start a new pool."
    with page.route("**/h3_pool/status", lambda route: route.fulfill(json=status)):
        panel.get_by_text("Lost workers were replaced").wait_for()
        assert panel.locator("pre").inner_text() == "Rank 1 (cuda:1) is gone (SIGKILL)."


def test_the_panel_shows_markup_as_text_and_follows_the_theme_and_the_language(page, panel):
    markup = "<img src=x onerror=alert(1)>"
    worker = {"device": "cuda:0", "model": markup, "state": "lost", "used": 2**33, "weights": 3000, "capacity": 2**34}
    last = {"cached_steps": [2, 3], "computed_steps": [0, 1, 4], "blocks_saved": 0.39, "restarts": 1}
    status = {"state": "idle", "workers": [worker], "layout": markup, "last_run": last}
    status |= {"problem": f"{markup}. Run again.", "outcome": "failed"}
    page.route("**/h3_pool/status", lambda route: route.fulfill(json=status))
    panel.get_by_text("2 of 5; 39% saved").wait_for()
    text = panel.inner_text()
    assert text.count(markup) == 3 and not panel.locator("img").count()
    assert all(part in text for part in ("8.0 GiB of 16.0 GiB; weights 3 KiB", "Failed", "Run again."))
    assert panel.locator(".h3-steps i").evaluate_all("all => all.map(own => +!!own.className)") == [0, 0, 1, 1, 0]

    dark = panel.evaluate("own => getComputedStyle(own).color")
    page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    page.wait_for_function("dark => getComputedStyle(document.querySelector('.h3-pool-panel')).color != dark", arg=dark)
    page.evaluate("app.extensionManager.setting.set('Comfy.Locale', 'zh')")
    page.get_by_text("停止进程池并释放内存").wait_for()
    # The front end translates nodes without waiting for the language to load, so wait for it and refresh them.
    page.get_by_role("button", name="运行").first.wait_for()
    page.evaluate("app.refreshComboInNodes()")
    page.wait_for_function("LiteGraph.registered_node_types.H3PoolSampler?.title == '并行采样器'")
    page.click(browser.MAIN_MENU)
    page.get_by_role("menuitem", name="H3 Pool", exact=True).hover()
    page.get_by_role("menuitem", name="将 H3 加载器切换到 H3 Pool").wait_for()
    keep_screenshot(page, "chinese")
    keys = page.evaluate(
        "import('/extensions/h3-pool/words.js').then(own => Object.values(own.words).map(Object.keys))"
    )
    assert keys[0] == keys[1]
