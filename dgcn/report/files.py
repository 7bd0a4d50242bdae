"""The files of a report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from dgcn._util.outputs import refuse_to_replace, writing
from dgcn.errors import UsageError


def write_report(folders: Sequence[Path], page: Path, title: str, overwrite: bool) -> tuple[list[Path], int]:
    """Returns the files, and the number of runs."""
    from dgcn.report.comparison import Comparison
    from dgcn.report.page import render_page
    from dgcn.report.runs import read_runs
    from dgcn.report.table import render_csv, render_means_csv

    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UsageError(f"--out names the page, so it is a file that ends in .html, not {str(page)!r}")
    outputs = {page: "report", page.with_suffix(".csv"): "table of runs", page.with_suffix(".means.csv"): "means"}
    refuse_to_replace(outputs, overwrite)
    comparison = Comparison(read_runs(folders))
    contents = render_page(comparison, title).encode(), render_csv(comparison), render_means_csv(comparison)
    with writing(outputs, overwrite) as files:
        for file, content in zip(files, contents, strict=True):
            file.write(content)
    return list(outputs), len(comparison.runs)
