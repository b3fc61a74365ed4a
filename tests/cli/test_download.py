"""Against a stand-in hub on loopback, which serves the small model under the published names."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from h3_core.checkpoint.checkpoint import open_checkpoint
from support import ROOT, difference, runs

PUBLISHED = {
    "model": "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "video_vae": "vae/minimax_h3_video_vae_int8_convrot.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        data = self.server.files.get(self.path)
        self.send_response(404 if data is None else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(data or b"").hexdigest()}"')
        self.send_header("Content-Length", str(self.server.claims.get(self.path, len(data or b""))))
        self.end_headers()

    def do_GET(self):
        self.server.fetched += [self.path] * (self.path in self.server.files)
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(single_files, diffusers_folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {
            f"/Comfy-Org/MiniMax-H3/resolve/main/{name}": single_files[role].read_bytes()
            for role, name in PUBLISHED.items()
        }
        for file in (diffusers_folder / "tokenizer").iterdir():
            server.files[f"/MiniMaxAI/MiniMax-H3/resolve/main/tokenizer/{file.name}"] = file.read_bytes()
        server.fetched, server.claims = [], {}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def download(hub, models, *flags):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("HF_") and "proxy" not in name.lower()
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(models.parent / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-m", "h3_core", "download", "--models", models, *flags]
    return subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_size_and_licence_come_first_and_nothing_is_fetched_unasked(hub, tmp_path):
    done = download(hub, tmp_path / "models")
    assert done.returncode == 1 and "add --yes" in done.stderr
    assert "GiB in all" in done.stdout and "licence" in done.stdout
    assert not hub.fetched and not (tmp_path / "models").exists()


def test_the_downloaded_folder_makes_a_clip_and_only_gaps_are_fetched_again(hub, tmp_path, pools, checkpoint):
    models = tmp_path / "my models"
    assert download(hub, models, "--yes").returncode == 0 and len(hub.fetched) == 7
    (models / PUBLISHED["audio_vae"]).write_bytes(b"cut short")
    assert download(hub, models, "--yes").returncode == 0 and len(hub.fetched) == 8
    clips = [
        runs.on(pools(1), own).generate("A <d>cat</d>", width=32, height=32, frames=22, steps=1)
        for own in (open_checkpoint(models, {}), checkpoint)
    ]
    assert difference(*((clip.video, clip.audio) for clip in clips)) < 1e-5


@pytest.mark.parametrize(
    ("fault", "message"), [("gone", "Could not download vae/minimax_h3_audio"), ("huge", "Make room")]
)
def test_a_download_that_cannot_work_stops_before_it_starts(hub, tmp_path, fault, message):
    route = f"/Comfy-Org/MiniMax-H3/resolve/main/{PUBLISHED['audio_vae']}"
    if fault == "gone":
        del hub.files[route]
    else:
        hub.claims[route] = 2**60
    done = download(hub, tmp_path / "models", "--yes")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr and not hub.fetched
