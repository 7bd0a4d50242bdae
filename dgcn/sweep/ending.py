"""The end of a sweep: its table, its best settings and its report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dgcn._util.stdout import say
from dgcn._util.units import printable, readable_seconds
from dgcn.errors import DgcnError
from dgcn.report.files import write_report
from dgcn.sweep.ledger import Ledger
from dgcn.sweep.options import Sweep
from dgcn.sweep.trials import label


def conclude(sweep: Sweep, failed_jobs: int = 0) -> None:
    """Raises, once all is written, if any trial has not finished."""
    ledger = Ledger(sweep)
    ledger.conclude()
    trials = ledger.content["trials"]
    if finished := [sweep.folder / name for name, trial in trials.items() if trial["status"] == "finished"]:
        page = sweep.folder / "report.html"
        if not sweep.shared.get("quiet"):
            say(_table(ledger.content))
        write_report(finished, page, "dgcn sweep", sweep.overwrite_report)
        if not sweep.shared.get("quiet"):
            say(printable(f"wrote {ledger.path}, and {page} with its tables"))
    if missing := len(trials) - len(finished):
        raise DgcnError(f"{missing:,} of {len(trials):,} trials have not finished; {ledger.path} lists them")
    if failed_jobs:
        raise DgcnError(f"{failed_jobs:,} of the sweep's jobs failed; their errors are above")


def _table(content: Mapping[str, Any]) -> str:
    def cell(figure: Mapping[str, float] | None, show: Callable[[float], str] = "{:.4f}".format) -> str:
        parts = [figure["mean"], figure["deviation"]] if figure else []
        return " ± ".join(show(part) for part in parts if part is not None) or "–"

    rows = [["settings", "runs", "metric", "validation", "test", "epoch", ""]]
    for group in content["groups"]:
        scores = cell(group["val"]), cell(group["test"]), cell(group["epoch_seconds"], readable_seconds)
        mark = "best by validation" * (group in content["best"] and len(content["groups"]) > 1)
        rows.append([label(group["settings"]) or "all", str(len(group["runs"])), group["metric"] or "", *scores, mark])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
