"""The figures that a benchmark measures, with whether each met its target."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    measure: str
    value: str
    met: bool | None = None  # None if it has no target


class Figures:
    """Collects figures. Each is also appended to `path` at once, so that a run that is stopped leaves those it had."""

    def __init__(self, path: Path | None = None, echo: bool = False) -> None:
        self._path = path
        self._echo = echo  # print each figure, for a benchmark that has no tables of its own
        self.missed: list[Figure] = []

    def add(self, measure: str, value: object, met: bool | None = None) -> None:
        figure = Figure(measure, str(value), met)
        if self._echo:
            print(f"{measure}: {value}", flush=True)
        if met is False:
            self.missed.append(figure)
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(asdict(figure)), file=file)

    def at_most(self, measure: str, value: float, limit: float) -> None:
        self.add(f"{measure}, at most {limit:g}", f"{value:.3g}", value <= limit)

    def at_least(self, measure: str, value: float, limit: float) -> None:
        self.add(f"{measure}, at least {limit:g}", f"{value:.3g}", value >= limit)

    def finish(self) -> int:
        """Print what was missed, and return the exit code."""
        lines = [f"Missed: {figure.measure}: {figure.value}." for figure in self.missed]
        print("\n" + "\n".join(lines or ["No target was missed."]))
        return 1 if self.missed else 0


def read_figures(path: Path) -> list[Figure]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [Figure(**json.loads(line)) for line in lines]
