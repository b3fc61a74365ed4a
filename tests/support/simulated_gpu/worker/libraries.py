"""Record the launches of comfy-kitchen's compiled module and of Triton. The Python around them is the real one."""

import ast
import functools
import inspect
import re
import textwrap

import torch

from .memory import buffer_of, launch

_OUTPUT = re.compile(r"[do]|out(put)?|\w+_out|workspace|scratch")  # as the compiled module names what it writes


def _kitchen_counts(name, arguments, writes):
    """The kind of a kernel, its backend, and what it computes."""
    first = next(iter(arguments.values()))
    if name.startswith("sage_sdpa") and "o" in arguments:
        keys = arguments.get("k", arguments.get("k_int8")).shape[2]
        return "attention", "kitchen int8", {"operations": 4 * first.numel() * keys}
    if name in ("sol_attn", "sol_attn_core"):
        keys = arguments["k"].shape[1] if "k" in arguments else arguments["seq_len"]
        return "attention", "kitchen sol", {"operations": 4 * arguments["out"].numel() * keys}
    if "conv3d" in name:
        operations = 2 * arguments["out"].numel() * arguments["w"].numel() // arguments["K"]
        return "convolution", "kitchen cuda", {"operations": operations}
    if re.search(r"^cutlass|gem[mv]|^int\d_linear", name):
        result = arguments.get("out", writes[0])  # some list a workspace first
        return (
            "matmul",
            "kitchen cuda",
            {"operations": 2 * result.numel() * first.shape[-1], "bits": 8 * first.itemsize},
        )
    rows = first.numel() // first.shape[-1] if name.startswith("quantize") else 0
    return "pass", "kitchen cuda", {"quantised_rows": rows}


def _kitchen_kernel(name, signature):
    """Check the arguments against the signature that the compiled function documents, and record the launch."""
    parameters = re.findall(r"(\w+): (?:ndarray\[(.*?)\])?", signature)

    def run(*positional, **named):
        arguments = dict(zip((parameter for parameter, _ in parameters), positional, strict=False)) | named
        reads, writes = [], []
        for index, (parameter, constraints) in enumerate(parameters):
            if not torch.is_tensor(tensor := arguments.get(parameter)):
                continue
            dtype, shape = re.search(r"dtype=(\w+)", constraints), re.search(r"shape=\((.*?)\)", constraints)
            if (
                not tensor.is_cuda
                or (dtype and tensor.dtype != getattr(torch, dtype[1]))
                or (shape and tensor.dim() != len(shape[1].split(",")))
            ):
                raise TypeError(f"{name}(): incompatible function arguments: {parameter} must be [{constraints}]")
            is_fresh = index > 0 and tensor.numel() and not buffer_of(tensor).written  # such as a quantiser's scales
            (writes if _OUTPUT.fullmatch(parameter) or is_fresh else reads).append(tensor)
        kind, backend, counts = _kitchen_counts(name, arguments, writes)
        launch(name, kind, backend, reads, writes, **counts)
        return True  # from those that may decline a shape

    return run


class _CompiledModule:
    """Whatever takes a stream is a kernel. The rest, such as the plan of a workspace, runs on the host as it is."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        member = getattr(self._real, name)
        signature = (member.__doc__ or "").partition("\n")[0] if callable(member) else ""
        vars(self)[name] = _kitchen_kernel(name, signature) if "stream" in signature else member
        return vars(self)[name]


def patch_kitchen(backend):
    assert backend._C is not None, backend._EXT_ERROR
    backend._C = _CompiledModule(backend._C)
    backend._wrap_for_dlpack = lambda tensor: tensor


@functools.cache
def _loaded_and_stored(function):
    """The names of the pointers that a Triton kernel passes to `tl.load`, and of those that it passes to `tl.store`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    definitions = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(targets, values, strict=False):
                definitions.setdefault(ast.unparse(target), value)

    def pointer(expression):
        while isinstance(expression, ast.BinOp):  # a pointer comes before its offsets
            expression = expression.left
        name = ast.unparse(expression)
        is_local = name in definitions and name not in inspect.signature(function).parameters
        return pointer(definitions[name]) if is_local else name

    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [
        {pointer(call.args[0]) for call in calls if ast.unparse(call.func) == access}
        for access in ("tl.load", "tl.store")
    ]


def _launch_triton(kernel, *positional, grid, warmup, **named):
    arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    if not all(tensor.is_cuda for tensor in tensors.values()):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    loaded, stored = _loaded_and_stored(kernel.fn)
    assert stored & set(tensors), f"cannot tell what {kernel.fn.__name__} writes"
    reads = [tensor for name, tensor in tensors.items() if name in loaded or name not in stored]
    launch(kernel.fn.__name__, "pass", "triton", reads, [tensors[name] for name in stored & set(tensors)])


def patch_triton(jit):
    jit.JITFunction.run = _launch_triton
