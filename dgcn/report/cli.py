"""The command line of `dgcn report`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dgcn._util.arguments import Value
from dgcn._util.flags import Settings, command_parser, declared, flag
from dgcn._util.stdout import say
from dgcn.launch import Parser, run_alone
from dgcn.report.files import write_report


@dataclass(frozen=True)
class _PageOptions(Settings):
    out: str = flag(
        "report.html", "the page; its tables go to FILE.csv and FILE.means.csv", Value("FILE.html"), group="output"
    )
    title: str = flag("dgcn runs", "the page's heading", Value("TEXT"))
    overwrite: bool = flag(False, "replace files even if they are not an earlier report, unchanged")


def main(argv: Sequence[str] | None = None) -> int:
    about = "Compare runs on one self-contained HTML page, and write its tables as CSV beside it."
    parser = command_parser(Parser, "report", "RUN [RUN ...] [options]", about, declared(_PageOptions))
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder that holds runs")
    arguments = parser.parse_args(argv)
    return run_alone(lambda: _report(arguments))


def _report(arguments: argparse.Namespace) -> int:
    folders = [Path(name).expanduser() for name in arguments.runs]
    files, count = write_report(folders, Path(arguments.out).expanduser(), arguments.title, arguments.overwrite)
    say(f"wrote {files[0]}, {files[1]} and {files[2]} ({count} {'run' if count == 1 else 'runs'})")
    return 0
