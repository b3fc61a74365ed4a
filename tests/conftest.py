import functools
import itertools
import logging
import os

import pytest

from h3_core import Lora, cpu_kernels
from h3_core.checkpoint import demo
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.pool.pool import Pool
from h3_core.runtime.devices import Device
from support import ROOT, runs
from support.workers import Spy


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """When two processes share the tests, those that need one ComfyUI or the large pools stay together."""
    together = {"test_layouts": "large pools", "test_vaes": "large pools", "test_inpaint": "large pools"}
    for item in items:
        group = "comfyui" if item.path.parent.name == "comfyui" else together.get(item.path.stem, item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def spy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H3_TEST_SPY", str(folder))
        patch.setenv(cpu_kernels.SWITCH, "0")  # so that workers run what users' devices run; see tests/cpu_kernels
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "support" / "spy"), prepend=os.pathsep)
        yield Spy(folder)


@pytest.fixture(scope="session")
def opened_pools():
    yield (opened := {})
    for pool in opened.values():
        pool.close()


@pytest.fixture(scope="session")
def pools(opened_pools):
    """Warm pools by size and transport, shared by all tests."""

    def pool(size, transport="gloo"):
        if (size, transport) not in opened_pools:
            opened_pools[size, transport] = Pool(["cpu"] * size, transport)
        return opened_pools[size, transport]

    return pool


@pytest.fixture(scope="module", autouse=True)
def stop_rare_pools(opened_pools):
    """An idle worker takes 300 MB. With every pool left warm, two test processes exhaust 24 GiB."""
    yield
    for (size, transport), pool in opened_pools.items():
        if size > 4 or transport != "gloo":
            pool.stop()


@pytest.fixture(scope="session")
def built_reference(tmp_path_factory):
    from support import reference

    folder = tmp_path_factory.mktemp("diffusers")
    return reference.build(folder), folder


@pytest.fixture(scope="session")
def pipeline(built_reference):
    return built_reference[0]


@pytest.fixture(scope="session")
def diffusers_folder(built_reference):
    return built_reference[1]


@pytest.fixture(scope="session")
def checkpoint(pipeline, diffusers_folder):
    return open_checkpoint(diffusers_folder, {})


@pytest.fixture(scope="session")
def official_folder(pipeline, diffusers_folder, tmp_path_factory):
    from support import layouts

    return layouts.write_official(pipeline, diffusers_folder, tmp_path_factory.mktemp("official") / "My H3 v1.0 模型")


@pytest.fixture(scope="session")
def single_files(pipeline, tmp_path_factory):
    from support import layouts

    return layouts.write_single_files(pipeline, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def lora(pipeline, tmp_path_factory):
    """On every layer. weights/test_lora.py ties it to weights merged by hand."""
    from support import layouts, loras

    tensors, _ = loras.comfyui(loras.invent(pipeline.transformer, loras.EVERY))
    return Lora(layouts.save(tmp_path_factory.mktemp("loras") / "every layer.safetensors", tensors))


@pytest.fixture(scope="session")
def demo_checkpoint(tmp_path_factory):
    """The demo's twin with random weights, in which every parameter matters."""
    return open_checkpoint(demo.build_random(tmp_path_factory.mktemp("demo")), {})


@pytest.fixture(scope="session")
def one_rank(pools, checkpoint):
    """The latents of `runs.sample` on one rank, by token count. test_pipeline.py ties one rank to diffusers."""
    return functools.cache(lambda tokens=131: runs.sample(runs.on(pools(1), checkpoint), tokens)[0])


@pytest.fixture(autouse=True)
def log_level(caplog):
    """caplog puts it back afterwards, which matters because the command line sets it."""
    caplog.set_level(logging.INFO, "h3_pool")


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a worker was started")

    monkeypatch.setattr("h3_core.pool.startup.start_worker", refuse)


@pytest.fixture
def posing():
    """A CPU that claims to be another vendor's device, so that stand-in kernels can run on it."""

    def make(vendor, generation=0, seconds=()):
        device = Device("cpu")
        device.vendor, device.generation = vendor, generation
        times = itertools.chain(seconds, itertools.repeat(1.0))
        device.race = lambda works: [next(times) for _ in works]
        return device

    return make
