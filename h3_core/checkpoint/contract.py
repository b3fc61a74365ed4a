"""A FastH3 checkpoint's contract: the JSON in which FastVideo records how the checkpoint must be sampled.

This module finds the contract and checks single fields. `fasth3.py` knows what the fields mean.
"""

from collections.abc import Callable
from typing import Any

from ..errors import H3Error, is_integer, is_number
from ..sampling.schedule import MAX_STEPS
from ..weights.component import Component
from ..weights.safetensors_file import parse_embedded_json, read_json

CONTRACT_FILE = "fastvideo_inference.json"
METADATA_KEY = "source_inference_contract"  # a single file keeps the same JSON under this key of its metadata
REQUIRED: Any = object()  # in place of a default, for a field that must be present


class Contract:
    """The fields of one contract. Each getter raises an H3Error that names the field if it is missing or invalid."""

    def __init__(self, source: object, fields: dict[str, Any]) -> None:
        self.source = source  # its name in messages
        self.fields = fields
        self._read: set[str] = set()

    @property
    def is_pdd(self) -> bool:
        """Whether it describes a model distilled by PDD, as opposed to DMD."""
        return "pdd_steps" in self.fields or "pdd_step_indices" in self.fields

    def get(self, name: str, wanted: str, is_valid: Callable[[Any], object], default: Any = REQUIRED) -> Any:
        """Return a field that passes `is_valid`. `wanted` says in words what passes, to follow "must be"."""
        self._read.add(name)
        if name not in self.fields:
            if default is not REQUIRED:
                return default
            problem = "is missing"
        else:
            value = self.fields[name]
            if not isinstance(value, bool) and is_valid(value):  # no field is a boolean, and True would pass for 1
                return value
            problem = f"is {value!r:.80}"
        raise H3Error(f"In {self.source}, {name} {problem}, but must be {wanted}. Restore the published file.")

    def require(self, name: str, expected: object, why: str = "") -> None:
        """Raise unless a field equals `expected`. If that is an integer, the field must be one too."""

        def is_expected(value: Any) -> bool:
            if is_integer(expected) and not is_integer(value):
                return False
            return value == expected

        self.get(name, f"{expected!r}{why}", is_expected)

    def number(self, name: str, wanted: str, is_valid: Callable[[float], bool], default: Any = REQUIRED) -> Any:
        """Return a field that is a number and passes `is_valid`."""
        return self.get(name, wanted, lambda value: is_number(value) and is_valid(value), default)

    def integers(self, name: str, wanted: str, is_valid: Callable[[list[int]], bool]) -> list[int]:
        """Return a field that is a list of integers, no longer than a schedule may be, and passes `is_valid`."""

        def is_valid_list(value: Any) -> bool:
            if not isinstance(value, list) or not 0 < len(value) <= MAX_STEPS:
                return False
            return all(is_integer(item) for item in value) and is_valid(value)

        return list(self.get(name, f"a list of whole numbers that {wanted}", is_valid_list))

    def refuse_unread_fields(self) -> None:
        """Raise if it has a field that no getter was asked for, since that setting would be ignored."""
        if unknown := sorted(self.fields.keys() - self._read):
            raise H3Error(
                f"{self.source} has the unknown field {unknown[0]!r:.60}. "
                "Restore the published file, or update H3 Pool."
            )


def find_contract(dit: Component) -> Contract | None:
    """Return a transformer's contract: the file beside its folder, else the one in its metadata, else None."""
    folder = dit.path if dit.path.is_dir() else dit.path.parent
    path = folder.parent / CONTRACT_FILE
    if folder.name in ("transformer", "transformer_ref") and path.is_file():
        contract = Contract(path, read_json(path))
        # Where both transformers lie side by side, a PDD contract is Ref2VA's and a DMD contract is FL2VA's.
        described = folder.with_name("transformer_ref" if contract.is_pdd else "transformer")
        if described == folder or not described.is_dir():
            return contract
    if METADATA_KEY in dit.metadata:
        source = f"the {METADATA_KEY} of {dit.path}"
        return Contract(source, parse_embedded_json(dit.metadata[METADATA_KEY], source))
    return None
