"""The templates, the panel and the help pages in ComfyUI's own front end."""

import itertools
import json
import os
from urllib.parse import quote

import pytest

from support import ROOT, browser
from support.host import PACK_FOLDER
from support.workers import alive, eventually

NAMES = sorted(path.stem for path in (ROOT / "workflows").glob("*.json"))
OPEN = """async (workflow) => {
    await app.loadGraphData(workflow);
    const nodes = app.graph.nodes;
    return {
        missing: nodes.filter((node) => !(node.type in LiteGraph.registered_node_types)).map((node) => node.type),
        boxes: nodes.map((node) => [node.title, node.pos[0], node.pos[1] - 30, node.size[0], node.size[1] + 30]),
        prompt: JSON.stringify((await app.graphToPrompt()).output),
    };
}"""


@pytest.fixture(scope="module")
def page(comfy):
    with browser.opened(comfy) as page:
        yield page


@pytest.fixture
def panel(page):
    if not page.locator(".h3-pool-panel").count():
        page.click(".h3-pool-tab-button")
    return page.locator(".h3-pool-panel")


def keep_screenshot(page, name):
    if folder := os.environ.get("H3_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


@pytest.mark.parametrize("name", NAMES)
def test_a_template_opens_whole_and_tidy_and_converts_to_its_api_twin(comfy, page, name):
    template = comfy.call(f"/api/workflow_templates/{quote(PACK_FOLDER)}/{name}.json")
    opened, twin = page.evaluate(OPEN, template), json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text())
    keep_screenshot(page, name)
    converted = json.loads(opened["prompt"])
    assert not opened["missing"]
    assert {key: (own["class_type"], own["inputs"]) for key, own in converted.items()} == {
        key: (own["class_type"], own["inputs"]) for key, own in twin.items()
    }
    for (one, x, y, w, h), (other, left, top, wide, high) in itertools.combinations(opened["boxes"], 2):
        assert min(x + w, left + wide) <= max(x, left) or min(y + h, top + high) <= max(y, top), (one, other)
    files = {v for own in twin.values() for v in own["inputs"].values() if str(v).endswith(".safetensors")}
    links = [model for node in template["nodes"] for model in node["properties"].get("models", ())]
    assert files == {own["name"] for own in links if own["url"].endswith(f"/{own['directory']}/{own['name']}")}


def test_the_demo_runs_to_a_playable_video_while_the_panel_follows_and_then_stops_the_pool(comfy, page, panel):
    page.evaluate(OPEN, json.loads((ROOT / "workflows" / "demo.json").read_text()))
    page.evaluate("""() => {
        app.graph.getNodeById(3).widgets.find((widget) => widget.name == "steps").value = 40;
        window.seen = [];
        const panel = document.querySelector(".h3-pool-panel");
        new MutationObserver(() => seen.push(panel.innerText)).observe(panel, { childList: true, subtree: true });
        app.queuePrompt(0);
    }""")
    page.wait_for_function(
        "seen.some((text) => /Sampling\\s+[1-9]\\d* of 40 steps\\s+Time per step[^]*Time left/.test(text))"
    )
    keep_screenshot(page, "running")
    page.wait_for_function("[...document.querySelectorAll('video')].some((video) => video.readyState >= 2)")
    played = page.evaluate("""async () => {
        const video = [...document.querySelectorAll("video")].find((video) => video.readyState >= 2);
        video.muted = true;
        await video.play();
        await new Promise((resolve) => video.addEventListener("timeupdate", resolve));
        return [video.videoWidth, video.videoHeight, video.duration];
    }""")
    assert played == pytest.approx([320, 192, 39 / 24], abs=0.05)
    panel.get_by_text("Ready").wait_for()
    keep_screenshot(page, "finished")
    text = panel.inner_text()
    assert all(word in text for word in ("Layout", "Attention", "gloo", "Encode", "Sample", "Decode", "GiB"))
    workers = [worker["pid"] for worker in comfy.call("/h3_pool/status")["workers"]]
    assert panel.locator(".h3-worker").count() == len(workers) == 2 and all(map(alive, workers))
    panel.locator(".h3-stop").click()
    panel.get_by_text("Stopped", exact=True).wait_for()
    assert eventually(lambda: not any(map(alive, workers))) and panel.locator(".h3-stop").is_disabled()


def test_the_panel_shows_markup_as_text_and_follows_the_theme_and_the_language(page, panel):
    markup = "<img src=x onerror=alert(1)>"
    worker = {"device": "cuda:0", "model": markup, "state": "lost", "used": 2**33, "weights": 2**32, "capacity": 2**34}
    last = {"cached_steps": [2, 3], "computed_steps": [0, 1, 4], "blocks_saved": 0.39, "restarts": 1}
    status = {"state": "idle", "workers": [worker], "problem": markup, "layout": markup, "last_run": last}
    page.route("**/h3_pool/status", lambda route: route.fulfill(json=status))
    panel.get_by_text("2 of 5; 39% saved").wait_for()
    assert panel.inner_text().count(markup) == 3 and not panel.locator("img").count()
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
    keep_screenshot(page, "chinese")
    keys = page.evaluate(
        "import('/extensions/h3-pool/words.js').then(own => Object.values(own.words).map(Object.keys))"
    )
    assert keys[0] == keys[1]
