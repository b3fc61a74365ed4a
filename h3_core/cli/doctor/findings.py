"""The result of one check, and how results are printed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import H3Error, UnavailableError
from ..table import table

OK = "ok"
FAILED = "FAILED"
UNAVAILABLE = "unavailable"  # this machine lacks it, which is no failure


@dataclass(frozen=True)
class Finding:
    cells: tuple[str, ...]  # its row from the left: what was checked, and then any figures
    result: str
    note: str = ""

    @staticmethod
    def of_error(cells: tuple[str, ...], error: H3Error) -> "Finding":
        return Finding(cells, UNAVAILABLE if isinstance(error, UnavailableError) else FAILED, str(error))


def findings_table(heading: Sequence[str], findings: Sequence[Finding]) -> str:
    """Format the checks that ran. A check that raised an error has no figures."""
    rows = [[*heading, "Result"]]
    for finding in findings:
        if finding.result != UNAVAILABLE:
            blanks = [""] * (len(heading) - len(finding.cells))
            rows.append([*finding.cells, *blanks, finding.result])
    return table(rows)


def notes(findings: Sequence[Finding]) -> list[str]:
    """Return each distinct error or reason for unavailability, as an item of a Markdown list."""
    return list(dict.fromkeys(f"- {finding.result}: {finding.note}" for finding in findings if finding.note))
