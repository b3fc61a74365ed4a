"""Installing with pip, outside the checkout. Dependencies are this environment's, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys

from support import ROOT
from support.media import read_mp4

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def files_in(site):
    return {path.relative_to(site) for path in site.glob("h3_core/**/*.py")}


def test_a_wheel_and_a_git_url_install_only_the_core_with_a_working_command(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "models"))
    author = ["-c", "user.name=H3 Pool", "-c", "user.email=tests@localhost"]
    for command in (["init", "--quiet"], ["add", "."], [*author, "commit", "--quiet", "-m", "All"]):
        subprocess.run(["git", *command], cwd=clone, check=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone], check=True)
    for name, source in (("git", f"git+{clone.as_uri()}"), ("wheel", next(tmp_path.glob("*.whl")))):
        site = tmp_path / name
        subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source], check=True)
        assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"h3_core", "bin"}
        assert files_in(site) == files_in(ROOT) and list(site.glob("bin/h3-pool*"))
    flags = "generate --model demo --prompt Cats --devices cpu --short-edge 32 --steps 1 --output out.mp4"
    environment = os.environ | {"PYTHONPATH": str(site)}  # which comes before an editable install
    subprocess.run([next(site.glob("bin/h3-pool*")), *flags.split()], cwd=tmp_path, env=environment, check=True)
    assert len(read_mp4(tmp_path / "out.mp4")[0]) == 39
