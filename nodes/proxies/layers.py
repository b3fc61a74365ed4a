"""Placeholders for the transformer's blocks. ComfyUI's own nodes may count them and look at them, but nothing more."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from ...h3_core.architecture import DiTConfig
from ...h3_core.errors import H3Error
from .compatibility import USE_PLAIN_LOADER


def out_of_reach(name: str) -> H3Error:
    """Return the error for a node that asks for a layer.

    It is no AttributeError, from which a node would conclude that there is no such layer, and silently change nothing.
    """
    return H3Error(
        f"This node reaches for the transformer's {name}, but H3 Pool keeps the layers in its workers. Remove it, or "
        f"give it the stock model loader's MODEL. {USE_PLAIN_LOADER}"
    )


class _Placeholder:
    """A layer that has only the given parts, and cannot be called or changed."""

    _name: str

    def __init__(self, name: str, **parts: object) -> None:
        vars(self).update(parts, _name=name)

    def __getattr__(self, part: str) -> NoReturn:
        # ComfyUI's LoRA loader skips a file's attention hints if the layer has no place for them.
        if part.startswith("_") or part == "comfy_attention":
            raise AttributeError(part)
        raise out_of_reach(f"{self._name}.{part}")

    def __setattr__(self, part: str, value: object) -> NoReturn:
        raise out_of_reach(f"{self._name}.{part}")

    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        raise out_of_reach(self._name)


class Blocks(_Placeholder):
    """The list of blocks. As in a ModuleList, each is also an attribute that is named after its index."""

    _blocks: list[_Placeholder]

    def __init__(self, dit: DiTConfig) -> None:
        blocks = [_block(f"blocks.{index}", dit.has_vsa_gates) for index in range(dit.blocks)]
        super().__init__("blocks", _blocks=blocks, **{str(index): block for index, block in enumerate(blocks)})

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[_Placeholder]:
        return iter(self._blocks)

    def __getitem__(self, index: Any) -> _Placeholder | Sequence[_Placeholder]:
        return self._blocks[index]

    def __setitem__(self, index: object, block: object) -> NoReturn:
        raise out_of_reach(f"blocks.{index}")


def _block(name: str, has_gate: bool) -> _Placeholder:
    """Model Sparse Attention looks whether a block's attention has the gate that FastH3 adds."""
    gate = _Placeholder(f"{name}.attn.to_gate_compress") if has_gate else None
    return _Placeholder(name, attn=_Placeholder(f"{name}.attn", to_gate_compress=gate))
