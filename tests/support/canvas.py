"""What a user does on ComfyUI's canvas, and what they see there."""

import itertools
import json

TITLE_HEIGHT = 30
FIND = 'id.split(":").reduce((outer, part) => outer.subgraph.getNodeById(part), { subgraph: app.rootGraph })'
WATCH_ENDINGS = """() => {
    for (const type of ["execution_success", "execution_error", "execution_interrupted"]) {
        app.api.addEventListener(type, ({ detail }) => (window.ending = { type, ...detail }));
    }
}"""
DRAW = """async () => {
    for (let frame = 0; frame < 2; frame++) {  // a node grows while it is drawn, and its elements follow
        app.canvas.draw(true, true);
        await new Promise(requestAnimationFrame);
    }
}"""


class Canvas:
    def __init__(self, page):
        self.page = page
        page.evaluate(WATCH_ENDINGS)

    def open(self, workflow):
        """Open a workflow as the template browser does, with all of it in view, and close the one before it."""
        self.page.evaluate(
            """async (workflow) => {
                const tabs = app.extensionManager.workflow;
                const before = tabs.activeWorkflow;
                const options = { openSource: "template", silentAssetErrors: true };
                await app.loadGraphData(workflow, true, true, null, options);
                await tabs.closeWorkflow(before);
            }""",
            workflow,
        )

    def on(self, node_id, expression, argument=None):
        """Evaluate an expression about `node` and `argument`. The ID may lead into subgraphs, like "105:6"."""
        script = f"([id, argument]) => {{ const node = {FIND}; return {expression}; }}"
        return self.page.evaluate(script, [str(node_id), argument])

    def set(self, node_id, **values):
        """Change widgets, as choosing or typing a value does."""
        self.on(
            node_id,
            """Object.entries(argument).forEach(([name, value]) => {
                const widget = node.widgets.find((own) => own.name == name);
                const earlier = widget.value;
                widget.value = value;
                widget.callback?.(value, app.canvas, node);
                node.onWidgetChanged?.(name, value, earlier, widget);
            })""",
            values,
        )

    def click(self, node_id, widget):
        self.draw()
        x, y = self.on(
            node_id,
            """app.canvasPosToClientPos([
                node.pos[0] + node.size[0] / 2,
                node.pos[1] + node.widgets.find((own) => own.name == argument).y + 10,
            ])""",
            widget,
        )
        self.page.mouse.click(x, y)

    def visible_widgets(self, node_id):
        return self.on(node_id, "node.widgets.filter((own) => node.isWidgetVisible(own)).map((own) => own.name)")

    def notes(self, node_id):
        """The lines of text that the pack shows on a node."""
        lines = "node.widgets?.find((own) => own.name == 'h3_pool_notes')?.element.children ?? []"
        return self.on(node_id, f"[...({lines})].map((line) => line.textContent)")

    def prompt(self):
        """The open workflow in API form, as the front end would queue it."""
        graph = json.loads(self.page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))
        for node in graph.values():
            node["inputs"].pop("video-preview", None)  # the front end sends its video player as an input
        return graph

    def queue(self):
        self.page.evaluate("() => { window.ending = null; return app.queuePrompt(0); }")

    def ending(self):
        return self.page.wait_for_function("window.ending").json_value()

    def run(self, change=lambda graph: None):
        """Run the open workflow. `change` edits the graph on its way to the server, and leaves the canvas alone."""

        def send(route):
            body = route.request.post_data_json
            change(body["prompt"])
            route.continue_(post_data=body)

        self.page.route("**/api/prompt", send, times=1)
        with self.page.expect_response("**/api/prompt") as response:
            self.queue()
        assert response.value.ok, response.value.text()
        ending = self.ending()
        assert ending["type"] == "execution_success", ending

    def draw(self):
        self.page.evaluate(DRAW)

    def overlaps(self):
        """The pairs of nodes that cover each other."""
        self.draw()
        boxes = self.page.evaluate("app.graph.nodes.map((node) => [node.title, ...node.pos, ...node.size])")
        return [
            (one, other)
            for (one, x, y, wide, high), (other, left, top, width, height) in itertools.combinations(boxes, 2)
            if max(x, left) < min(x + wide, left + width) and max(y, top) - TITLE_HEIGHT < min(y + high, top + height)
        ]

    def cut_off(self):
        """The texts on nodes that do not fit their room."""
        self.draw()
        return self.page.locator(".h3-notes, .dom-widget .comfy-markdown .tiptap").evaluate_all(
            """(all) => all
                .filter((box) => box.offsetParent && box.scrollHeight > box.closest(".dom-widget").offsetHeight + 1)
                .map((box) => box.innerText)"""
        )
