"""ComfyUI's front end in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
# Each has two selectors, for older and newer front ends.
PANEL_TAB = ".h3-pool-tab-button, [data-testid=h3-pool-tab-button]"
MAIN_MENU = ".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]"


def chromium():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip("needs Chromium on PATH or in CHROMIUM")


@contextmanager
def opened(comfy):
    from playwright.sync_api import sync_playwright

    settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
    comfy.call("/settings", settings | {"LiteGraph.Canvas.MaximumFps": 5})  # drawing in software starves the workers
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=FLAGS.split())
        page = browser.new_context(viewport={"width": 1800, "height": 900}).new_page()
        page.route(lambda url: not url.startswith(f"http://{comfy.address}/"), lambda route: route.abort())
        page.set_default_timeout(60_000)
        page.goto(f"http://{comfy.address}")
        ready(page)
        yield page
        browser.close()


def ready(page):
    page.wait_for_selector(PANEL_TAB)
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")
