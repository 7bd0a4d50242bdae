"""The command line of `dgcn export`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path

from dgcn._util.arguments import Value, options_from
from dgcn._util.flags import command_parser, declared, flag
from dgcn.launch import Parser, run_alone
from dgcn.trained.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class _ExportOptions(RunOptions):
    out: str = flag(MISSING, "a new folder", Value("DIR"), group="output")
    overwrite: bool = flag(False, "replace the export that is in DIR")


def main(argv: Sequence[str] | None = None) -> int:
    about = "Write a folder that scores a graph as dgcn predict does, with PyG alone."
    parser = command_parser(Parser, "export", "--run RUN --out DIR [options]", about, declared(_ExportOptions))
    options = options_from(_ExportOptions, parser.parse_args(argv))
    return run_alone(lambda: _export(options))


def _export(options: _ExportOptions) -> int:
    from dgcn.comm import LocalCommunicator
    from dgcn.export.folder import write_export
    from dgcn.runs.console import Console
    from dgcn.trained.run import TrainedRun

    console, out = Console(speaks=True, quiet=options.quiet), Path(options.out).expanduser()
    run = TrainedRun(LocalCommunicator(), options.folder, options.model, console.warn)
    write_export(run, out, options.overwrite)
    if run.stored.flags.get("dtype") == "bf16":
        console.say("note", "the export computes in float32, where dgcn predict uses the run's bfloat16")
    console.say("wrote", f"{out}, whose sample passes; python {out / 'score.py'} --help says how to use it")
    return 0


if __name__ == "__main__":
    sys.exit(main())
