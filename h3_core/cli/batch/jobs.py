"""Reading a jobs file, and checking all its jobs before any is started."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...engine.job import Job
from ...engine.prompt_list import convert_all, read_prompt_list, take_prompt
from ...engine.recipe import identity
from ...engine.settings import JSON_SETTINGS, SettingsReader, check_keys, merged
from ...errors import H3Error
from ...media.output import Output, checked_output
from ...pipeline import H3
from .folder import SEED_FIELD, Destination
from .seeds import consecutive_seeds, read_seeds
from .sglang import SGLANG_KEYS, RequestTranslator

log = logging.getLogger("h3_pool")

KEYS = ("prompt", "seeds", "output", "quality", "bit_depth", *JSON_SETTINGS, *SGLANG_KEYS)
DATA_FOLDER = ".inputs"  # in the output folder, for the contents of data: URIs

Settings = dict[str, Any]


@dataclass(frozen=True)
class Order:
    """One clip of a batch. It holds no pictures, so a batch may have very many."""

    line: int
    prompt: str
    settings: Settings  # the arguments of `generate`, with the seed
    destination: Destination
    recipe: dict[str, Any]  # as it was when the batch began
    tokens: int  # of its picture and sound

    @property
    def output(self) -> Output:
        return self.destination.output(self.recipe)

    def check(self, h3: H3) -> Job:
        """Read its media again, and return its job. If one of its files has changed, it now has another name."""
        job = h3.check(self.prompt, **self.settings, output=self.output.path)
        output = self.destination.output(job.recipe)
        return replace(job, output=checked_output(output.path, self.destination.quality, self.destination.bit_depth))

    def __str__(self) -> str:
        return f"line {self.line}, seed {self.settings['seed']}"


@dataclass(frozen=True)
class Defaults:
    """What the command's flags give to every line."""

    settings: Settings
    seeds: list[int]
    destination: Destination
    complete: Callable[[Settings], Settings]  # returns what a job still lacks once it has its line's settings


def read_orders(path: Path, h3: H3, defaults: Defaults) -> list[Order]:
    """Return the clips that a jobs file asks for, each once. A problem in any line raises, and all are listed."""
    reader = _OrderReader(path.parent, h3, defaults)
    by_line = convert_all(read_prompt_list(path), str(path), reader.orders)
    for notice in dict.fromkeys(reader.notices):
        log.warning("%s", notice)
    return [order for orders in by_line for order in orders]


class _OrderReader:
    def __init__(self, folder: Path, h3: H3, defaults: Defaults) -> None:
        self._reader = SettingsReader(folder)
        self._translator = RequestTranslator(self._reader, defaults.destination.folder / DATA_FOLDER)
        self._h3 = h3
        self._defaults = defaults
        self._by_name: dict[str, Order] = {}  # in lower case, since Windows and macOS tell no difference
        self.notices: list[str] = []

    def orders(self, line: int, data: dict[str, Any]) -> list[Order]:
        """Check one line. Its clips differ only in their seeds, so its media are read once."""
        own = self._translator.translate(check_keys("A job", data, KEYS), self.notices)
        prompt, seeds = take_prompt(own), self._take_seeds(own)
        destination = self._take_destination(own, several=len(set(seeds)) > 1)
        settings = merged(self._defaults.settings, self._reader.read(own))
        settings |= self._defaults.complete(settings)
        # Any output will do here. It tells the check that the frames need not all fit in memory.
        job = self._h3.check(prompt, **settings, output=destination.folder / f"clip{destination.suffix}")
        tokens = job.shape.video_tokens + job.shape.audio_tokens
        orders = []
        for seed in seeds:
            recipe = job.recipe | {"settings": job.recipe["settings"] | {"seed": seed}}
            order = Order(line, prompt, settings | {"seed": seed}, destination, recipe, tokens)
            if self._is_new(order):
                orders.append(order)
        for order in orders[:1]:
            checked_output(order.output.path, destination.quality, destination.bit_depth)
        return orders

    def _take_seeds(self, own: dict[str, Any]) -> list[int]:
        given = [read_seeds(own.pop(key)) for key in ("seed", "seeds") if key in own]
        if len(given) > 1:
            raise H3Error("There are both seed and seeds. Keep one.")
        seeds = given[0] if given else self._defaults.seeds
        count = own.pop("num_outputs_per_prompt", None)
        if count is None or count == len(seeds) or (count == 1 and not given):
            return seeds
        if len(seeds) > 1:
            raise H3Error(f"num_outputs_per_prompt is {count}, but there are {len(seeds)} seeds. Give 1 or {count}.")
        return consecutive_seeds(seeds[0], count)

    def _take_destination(self, own: dict[str, Any], several: bool) -> Destination:
        saving = {name: own.pop(name) for name in ("quality", "bit_depth") if name in own}
        name = own.pop("output", None)
        if several and isinstance(name, str) and SEED_FIELD not in name:
            raise H3Error(f"output is {name!r:.80}, but there are several seeds. Put {SEED_FIELD} in the name.")
        return replace(self._defaults.destination, name=name, **saving)

    def _is_new(self, order: Order) -> bool:
        earlier = self._by_name.setdefault(str(order.output.path).lower(), order)
        if earlier is order:
            return True
        if identity(earlier.recipe) != identity(order.recipe) or earlier.output != order.output:
            raise H3Error(f"Line {earlier.line} also saves to {order.output.path}. Give one of them another output.")
        self.notices.append(f"Line {order.line} repeats a clip of line {earlier.line}, which is made only once.")
        return False
