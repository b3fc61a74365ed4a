"""What bootstrap.py asks pip for on each platform. Nothing is installed."""

import runpy
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from support import ROOT


@pytest.fixture
def pip_commands(monkeypatch, tmp_path):
    """Returns the commands that one installation runs. All calls share an environment."""
    install = runpy.run_path(ROOT / "bootstrap.py")["install"]
    (tmp_path / "System32").mkdir()
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))

    def run(platform, has_driver, project="."):
        commands = []
        if has_driver:
            (tmp_path / "System32" / "nvcuda.dll").touch()
        install.__globals__.update(
            ENVIRONMENT=tmp_path,
            sys=SimpleNamespace(platform=platform),
            venv=SimpleNamespace(create=lambda *arguments, **options: None),
            python=lambda *arguments, cwd=None: commands.append(" ".join(arguments)),
        )
        install(project)
        return commands

    return run


@pytest.mark.parametrize(("platform", "has_driver"), [("linux", True), ("darwin", False), ("win32", False)])
def test_torch_comes_from_pypi_unless_windows_has_an_nvidia_driver(pip_commands, platform, has_driver):
    [command] = pip_commands(platform, has_driver)
    assert "--editable ." in command and "index-url" not in command


def test_a_new_driver_on_windows_replaces_the_cpu_only_torch_once(pip_commands):
    pip_commands("win32", has_driver=False)
    first, second = pip_commands("win32", has_driver=True)
    assert first.endswith("--upgrade --index-url https://download.pytorch.org/whl/cu130 torch torchvision")
    assert "--editable ." in second and "index-url" not in second
    assert not pip_commands("win32", has_driver=True)


def test_the_tests_get_their_pinned_torch_from_the_cuda_index(pip_commands):
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "torchvision")]
    assert pip_commands("win32", True, ".[test]")[0].split()[-2:] == pins
