"""Replace each of torch's CUDA kernels by one that allocates its results and records a launch.

Everything above the kernels is torch's own, so views, composite operators and custom operators behave as on a card.
"""

import functools
import math
import warnings
from typing import NamedTuple

import torch

from . import attention
from .cuda import LARGE_COPY_BYTES
from .memory import bytes_of, has_values, launch, new_tensor, values_of
from .recorder import CURRENT

MATMULS = {"mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # the left operand
OVERWRITES = ("fill_", "zero_", "normal_", "uniform_", "random_", "_index_put_impl_", "index_copy_")
GATHERS = ("index", "index_select", "gather")
SCATTERS = ("_index_put_impl_", "index_copy_", "index_add_")
TAKE_HOST_INDICES = ("index", "_index_put_impl_")
DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
NO_LAUNCH = ("empty", "empty_strided", "set_", "is_set_to", "record_stream")

_library = torch.library.Library("aten", "IMPL")


class Layout(NamedTuple):
    size: tuple
    stride: tuple
    dtype: torch.dtype


def _map(change, kind, value):
    """Apply `change` to every `kind` among an operator's arguments or results. Lists become tuples."""
    if isinstance(value, kind):
        return change(value)
    return tuple(_map(change, kind, item) for item in value) if isinstance(value, list | tuple) else value


def _tensors(value):
    tensors = []
    _map(tensors.append, torch.Tensor, value)
    return tensors


def _layout(tensor):
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _call_on(device, operator, arguments, options):
    """Call an operator again. Its overload is chosen anew, because a kernel gets numbers in place of tensors."""
    return operator.overloadpacket(*arguments, **{key: device if key == "device" else value for key, value in options})


@functools.cache
def _result_layouts(operator, arguments, options, scalar_types):
    """Ask torch's meta kernel, which checks the arguments, for the results' shapes.

    Meta kernels are slow, hence the cache. `scalar_types` is there for its key, in which 1 and 1.0 would be equal.
    """

    def on_meta(layout):
        return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")

    return _map(_layout, torch.Tensor, _call_on("meta", operator, *_map(on_meta, Layout, (arguments, options))))


def _resize(tensor, layout):
    """Only `out=` tensors and empty ones are resized, so no contents are lost."""
    if tuple(tensor.shape) != layout.size:
        tensor.set_(new_tensor(*layout))
    return tensor


def _read_back(operator, name, arguments, options):
    """Run an operator whose result the host needs at once, such as `item` or `nonzero`."""
    launch(name, "pass", "torch", _tensors(arguments), [])
    CURRENT.stream.synchronize()
    result = _call_on("cpu", operator, *_map(values_of, torch.Tensor, (arguments, options)))
    return _map(lambda values: _copy(new_tensor(*_layout(values)), values), torch.Tensor, result)


def _describe(name, arguments, reads, writes):
    """The kind of a kernel, its backend, and what it computes."""
    if name in MATMULS:
        left, right = arguments[MATMULS[name] :][:2]
        if left.dtype != right.dtype and name != "_scaled_mm":
            raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got {left.dtype} != {right.dtype}")
        return "matmul", "torch", {"operations": 2 * writes[0].numel() * left.shape[-1], "bits": 8 * left.itemsize}
    if name == "convolution":
        x, weight, transposed = arguments[0], arguments[1], arguments[6]
        operations = 2 * (x if transposed else writes[0]).numel() * math.prod(weight.shape[1:])
        return "convolution", "torch", {"operations": operations, "bits": 8 * x.itemsize}
    if name in attention.OPERATORS:
        return attention.describe(name, *arguments[:3])
    if name in GATHERS:
        return "pass", "torch", {"moved": 2 * bytes_of(writes[0])}
    if name in SCATTERS:
        return "pass", "torch", {"moved": 2 * bytes_of(reads[-1])}
    return "pass", "torch", {}


class _Kernel:
    """Stands in for one operator's CUDA kernel."""

    def __init__(self, operator):
        self._operator = operator
        self._name = operator.overloadpacket.__name__
        parameters = operator._schema.arguments
        self._parameters = [parameter.name for parameter in parameters]
        self._outputs = [parameter.name for parameter in parameters if parameter.is_out]
        self._mutated = [parameter.name for parameter in parameters if parameter.is_write]

    def __call__(self, *arguments, **named_options):
        named = dict(zip(self._parameters, arguments, strict=False)) | named_options
        options = tuple(named_options.items())
        reads = self._reads(named)
        if self._needs_values(reads):
            return _read_back(self._operator, self._name, arguments, options)

        signature = _map(_layout, torch.Tensor, (arguments, options))
        layouts = _result_layouts(self._operator, *signature, tuple(map(type, arguments)))
        if self._name == "resize_":
            return _resize(arguments[0], layouts)
        result, writes = self._results(named, layouts)

        kind, backend, counts = _describe(self._name, arguments, reads, writes)
        computed = kind in ("pass", "matmul") and all(map(has_values, reads + writes))
        launch(self._name, kind, backend, reads, writes, computed=computed, **counts)
        if computed:
            values = _call_on("cpu", self._operator, *_map(values_of, torch.Tensor, (arguments, options)))
            if not self._mutated:
                for tensor, its_values in zip(writes, _tensors(values), strict=False):
                    values_of(tensor).copy_(its_values.reshape(tensor.shape))
        return result

    def _reads(self, named):
        overwrites = self._name in OVERWRITES or (self._name in MATMULS and named.get("beta") == 0)
        unread = [*self._outputs, "self"] if overwrites else self._outputs
        reads = _tensors([value for key, value in named.items() if key not in unread])
        if self._name not in TAKE_HOST_INDICES and any(x.is_cpu and x.dim() for x in reads):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self._name} found cuda and cpu")
        return reads

    def _needs_values(self, reads):
        if self._name == "index":
            return any(index.dtype is torch.bool for index in reads[1:])
        return not DEPENDS_ON_VALUES.isdisjoint(self._operator.tags)

    def _results(self, named, layouts):
        """Return what the operator returns, and the tensors that it writes."""
        if not self._mutated:
            result = _map(lambda layout: new_tensor(*layout), Layout, layouts)
            return result, _tensors(result)
        writes = _tensors([named[key] for key in self._mutated])
        if layouts is None:
            return None, writes
        if isinstance(layouts, Layout):
            return _resize(writes[0], layouts), writes
        return tuple(map(_resize, writes, layouts)), writes


def _allocate(operator, *geometry, **options):
    return new_tensor(*_result_layouts(operator, tuple(map(tuple, geometry)), tuple(options.items()), ()))


def _copy(target, source, non_blocking=False):
    if not torch.is_tensor(source):
        return target.fill_(source)
    source = source.expand_as(target)
    if not target.numel():
        return target
    computed = has_values(source) and has_values(target)
    if target.is_cuda and source.is_cuda:
        launch("copy_", "pass", "torch", [source], [target], computed=computed)
    else:
        kind, host = ("upload", source) if target.is_cuda else ("download", target)
        backend = "pinned" if host.is_pinned() else "pageable"
        launch("copy_", kind, backend, [source], [target], computed=computed, moved=host.nbytes)
        if not (non_blocking and host.is_pinned()):
            CURRENT.stream.synchronize()
    # What passes through a large pinned buffer is bound for another card, so it need not be zeroed.
    passing_through = target.is_cpu and target.is_pinned() and target.nbytes > LARGE_COPY_BYTES
    if computed or (target.is_cpu and not passing_through):
        torch.ops.aten.copy_(values_of(target), values_of(source))
    return target


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
        for full_name in torch._C._dispatch_get_all_op_names():
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
            if full_name.startswith("aten::") and (has_kernel or full_name == "aten::convolution"):
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operator.is_view and name not in NO_LAUNCH:
                    _library.impl(operator, _Kernel(operator), "CUDA")
        for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            _library.impl(operator, functools.partial(_allocate, operator), "CUDA")
        _library.impl("copy_", _copy, "CUDA")
