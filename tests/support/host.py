"""A real ComfyUI on loopback, with the pack installed as a user would have it."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import psutil
import websocket

from . import ROOT, comfyui_path, layouts
from .workers import alive, eventually, free_port

PACK_FOLDER = "H3 Pool v0.1 节点"
ENDINGS = ("execution_success", "execution_error", "execution_interrupted")
TEXT = 3  # among the kinds of binary message


@dataclass
class Job:
    events: list = field(default_factory=list)
    previews: list = field(default_factory=list)  # encoded images
    texts: dict = field(default_factory=dict)  # by node
    outputs: dict = field(default_factory=dict)

    @property
    def ending(self):
        return self.events[-1]["type"]

    def data(self, kind):
        return [event["data"] for event in self.events if event["type"] == kind]

    @property
    def warnings(self):
        """All that the nodes were told to show, as one text."""
        return "\n".join(data["text"] for data in self.data("h3_pool.warning"))


class Host:
    def __init__(self, base, port, process):
        self.base, self.address, self.process = base, f"127.0.0.1:{port}", process
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, route, body=None):
        return json.loads(self.read(route, body) or "null")

    def read(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{self.address}{route}", data, {"Content-Type": "application/json"})
        with self._opener.open(request, timeout=60) as response:
            return response.read()

    def workers(self):
        return [worker["pid"] for worker in self.call("/h3_pool/status")["workers"]]

    def children(self):
        return sorted(child.pid for child in psutil.Process(self.process.pid).children())

    def answers(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.call("/system_stats")
        except OSError:
            return None

    def log(self):
        return (self.base / "console.log").read_text(errors="replace")

    def queue(self, workflow, on_event=lambda event: None):
        job, client = Job(), uuid.uuid4().hex
        url = f"ws://{self.address}/ws?clientId={client}"
        with closing(websocket.create_connection(url, timeout=300, http_no_proxy=["127.0.0.1"])) as socket:
            try:
                self.call("/prompt", {"prompt": workflow, "client_id": client})
            except urllib.error.HTTPError as error:
                raise ValueError(error.read().decode()) from None
            while not job.events or job.ending not in ENDINGS:
                message = socket.recv()
                if isinstance(message, bytes) and message[3] == TEXT:
                    length = int.from_bytes(message[4:8], "big")
                    job.texts[message[8 : 8 + length].decode()] = message[8 + length :].decode()
                elif isinstance(message, bytes):
                    job.previews.append(message[8:])
                else:
                    job.events.append(json.loads(message))
                    on_event(job.events[-1])
        job.outputs = {data["node"]: data["output"] or {} for data in job.data("executed")}
        return job

    def run(self, workflow):
        job = self.queue(workflow)
        assert job.ending == "execution_success", job.events[-1]
        return job

    def add_lora(self, name, tensors):
        return self.add_model("loras", name, tensors)

    def add_model(self, kind, name, tensors, metadata=None):
        folder = self.base / "models" / kind
        layouts.save(folder / name, tensors, metadata)
        os.utime(folder, (time.time() + len(os.listdir(folder)),) * 2)  # ComfyUI lists it again when its time changes
        return name

    def saved(self, job):
        [entry] = [entry for output in job.outputs.values() for entry in output.get("images", ())]
        return self.base / "output" / entry["subfolder"] / entry["filename"]


@contextmanager
def running(base):
    pack, port = base / "custom_nodes" / PACK_FOLDER, free_port()
    for name in ("h3_core", "nodes", "workflows", "web", "locales"):
        shutil.copytree(ROOT / name, pack / name)
    for name in ("__init__.py", "pyproject.toml"):
        shutil.copy(ROOT / name, pack)
    for test_nodes in (ROOT / "tests" / "support").glob("*_nodes.py"):
        shutil.copy(test_nodes, base / "custom_nodes")
    for name in ("input", "tmp"):
        (base / name).mkdir()
    command = [sys.executable, str(comfyui_path() / "main.py"), "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
    command += ["--preview-method", "latent2rgb"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with (base / "console.log").open("wb") as log:
        process = subprocess.Popen(
            command, cwd=base, stdout=log, stderr=log, env=environment | {"TMPDIR": str(base / "tmp")}
        )
    try:
        host = Host(base, port, process)
        assert eventually(host.answers, 180), host.log()
        yield host
        # The last test of all: whatever the others left running goes with a ComfyUI that is killed.
        workers = [child.pid for child in psutil.Process(process.pid).children()]
        process.kill()
        assert eventually(lambda: not any(map(alive, workers)) and not list(base.glob("tmp/h3-pool-*")))
    finally:
        process.kill()
        process.wait()
