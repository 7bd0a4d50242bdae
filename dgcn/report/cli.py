"""The command line of `dgcn report`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dgcn._util.arguments import Value
from dgcn._util.flags import Settings, command_parser, declared, flag
from dgcn._util.stdout import say
from dgcn.errors import DgcnError, UsageError
from dgcn.launch import Parser
from dgcn.launch.failure import describe, show


@dataclass(frozen=True)
class _PageOptions(Settings):
    out: str = flag("report.html", "the page; the table goes to FILE.csv", Value("FILE.html"), group="output")
    title: str = flag("dgcn runs", "the page's heading", Value("TEXT"))
    overwrite: bool = flag(False, "replace files even if they are not an earlier report, unchanged")


def main(argv: Sequence[str] | None = None) -> int:
    about = "Compare runs on one self-contained HTML page, and write its table as CSV beside it."
    parser = command_parser(Parser, "report", "RUN [RUN ...] [options]", about, declared(_PageOptions))
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder that holds runs")
    arguments = parser.parse_args(argv)
    try:
        _report(arguments)
    except (DgcnError, OSError, KeyboardInterrupt) as error:
        failure = describe(error)
        show(failure)
        return failure.status
    return 0


def _report(arguments: argparse.Namespace) -> None:
    from dgcn._util.outputs import refuse_to_replace, writing
    from dgcn.report.comparison import Comparison
    from dgcn.report.page import render_page
    from dgcn.report.runs import read_runs
    from dgcn.report.table import render_csv

    page = Path(arguments.out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UsageError(f"--out names the page, so it is a file that ends in .html, not {arguments.out!r}")
    table = page.with_suffix(".csv")
    outputs = {page: "report", table: "table of runs"}
    refuse_to_replace(outputs, arguments.overwrite)

    comparison = Comparison(read_runs([Path(name).expanduser() for name in arguments.runs]))
    contents = render_page(comparison, arguments.title).encode(), render_csv(comparison)
    with writing(outputs, arguments.overwrite) as files:
        for file, content in zip(files, contents, strict=True):
            file.write(content)
    count = len(comparison.runs)
    say(f"wrote {page} and {table} ({count} {'run' if count == 1 else 'runs'})")
