"""Rules about the source itself."""

import ast
import re
import subprocess
import sys

import pytest

from support import ROOT, comfyui_path

CORE = sorted((ROOT / "h3_core").rglob("*.py"))
LAYERS = (  # each may import only those on earlier lines
    "errors",
    "latents workflows",
    "geometry",
    "architecture",
    "runtime",
    "ops",
    "attention",
    "parallel",
    "weights",
    "model",
    "sampling",
    "cache",
    "planner",
    "checkpoint",
    "rpc",
    "worker pool",
    "media",
    "clip",
    "inputs",
    "engine",
    "film",
    "pipeline",
    "cli",
    "__init__ __main__",
)
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
DEPTH["cpu_kernels"] = DEPTH["rpc"]


def imports(path):
    """(module, level, is at the top of the file) for each import."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if getattr(node, "module", None) else [alias.name for alias in node.names]:
                yield name.partition(".")[0], getattr(node, "level", 0), node in tree.body


def folders_imported():
    """(importer, imported) for each import between the top-level folders and modules of h3_core."""
    for path in CORE:
        parts = path.relative_to(ROOT / "h3_core").with_suffix("").parts
        for name, level, _ in imports(path):
            assert level <= len(parts), f"{path} reaches outside h3_core"
            if level == len(parts):
                yield parts[0], name


def test_imports_point_one_way():
    assert not {(importer, name) for importer, name in folders_imported() if DEPTH[name] >= DEPTH[importer]}


def test_the_caller_never_imports_worker_code_and_only_a_worker_knows_the_cpu_kernels():
    assert {pair for pair in folders_imported() if pair[1] in ("worker", "cpu_kernels")} == {("worker", "cpu_kernels")}


def test_the_nodes_compute_only_through_the_public_stages():
    behind_h3 = r"h3_core\.(rpc|worker|ops|engine\.(encode|vae_calls|dit_run))\b|\bopen_checkpoint\b"
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "nodes").rglob("*.py")}
    assert not [name for name, source in sources.items() if re.search(behind_h3, source)]


def test_the_architecture_page_maps_every_folder_and_few_modules_lie_loose():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    folders = {path.parent.relative_to(ROOT) for path in CORE + sorted((ROOT / "nodes").rglob("*.py"))}
    assert not [folder for folder in folders if f"{folder.as_posix().removeprefix('h3_core/')}/`" not in page]
    assert len(list((ROOT / "h3_core").glob("*.py"))) <= 9


def test_the_core_needs_only_what_comfyui_ships_and_defers_the_slow_and_the_optional():
    eager = {"torch", "numpy", "einops", "PIL", "psutil", "tqdm", *sys.stdlib_module_names} - {
        "pickle",
        "multiprocessing",
    }
    deferred = {"av", "transformers", "tokenizers", "safetensors", "huggingface_hub", "typing_extensions"}
    deferred |= {"gguf", "pillow_heif"}  # which are optional
    for path in CORE:
        for name, level, at_top in imports(path):
            assert (
                level
                or name in eager
                or (not at_top and name in deferred)
                or (name == "triton" and "triton" in path.stem)  # which is itself imported only when chosen
            ), (path, name)


def test_only_the_device_interface_and_a_vendors_own_kernels_name_its_api():
    def naming(pattern):
        sources = CORE + sorted((ROOT / "nodes").rglob("*.py"))
        return {path.relative_to(ROOT).as_posix() for path in sources if re.search(pattern, path.read_text("utf-8"))}

    assert naming(r"cuda|torch\.npu|\"npu") == {"h3_core/runtime/devices.py", "h3_core/runtime/accelerator.py"}
    assert all(name.startswith("h3_core/cpu_kernels/") for name in naming("mkldnn"))
    assert naming(r"\bnpu_\w+\(|\.npu_\w+") == {
        "h3_core/attention/backends/ascend.py",
        "h3_core/ops/ascend_ops.py",
        "h3_core/weights/quant/int8.py",
    }


def test_the_quick_subset_names_tests_that_exist():
    for line in (ROOT / "tests" / "quick.txt").read_text(encoding="utf-8").splitlines():
        path, _, function = line.partition("::")
        assert (ROOT / path).exists(), line
        assert not function or f"def {function}(" in (ROOT / path).read_text(encoding="utf-8"), line


def test_requirements_are_comfyuis_own_without_torch():
    tomllib = pytest.importorskip("tomllib")

    def names(lines):
        return {re.match(r"[\w-]+", line)[0].lower() for line in lines if line[:1].isalpha()}

    ours = (ROOT / "requirements.txt").read_text().splitlines()
    assert names(ours) <= names((comfyui_path() / "requirements.txt").read_text().splitlines())
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert ours == [line for line in declared if not line.startswith(("torch", "huggingface"))]


def test_loading_starts_no_worker_and_leaves_transformers_to_the_workers():
    """The demo is written to a temporary folder, so the small process that removes such folders does start."""
    script = """if True:
        import sys, psutil, torch
        from h3_core import H3
        with H3.load("demo", devices="cpu,cpu"):
            [child] = psutil.Process().children()
            assert "-S" in child.cmdline() and not any(word.endswith("boot.py") for word in child.cmdline())
            assert not {"transformers", "av"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
