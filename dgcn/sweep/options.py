"""The command line of `dgcn sweep`: the trainer's flags, and those that vary. Quick to import."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgcn._util.arguments import ON_OFF, SWITCH
from dgcn._util.flags import Tag, add_flags, command_parser, spelled
from dgcn.config.settings import checked_settings, training_flags
from dgcn.errors import UsageError
from dgcn.launch import Parser
from dgcn.train.config import given_flags

MOST_TRIALS = 10_000
ALL_SPLITS = "all"

_NOT_FOR_SWEEPS = ("out", "overwrite", "resume", "runs")
_TRUTHS = {"true": True, "on": True, "false": False, "off": False}


@dataclass(frozen=True)
class Sweep:
    folder: Path
    shared: dict[str, Any]
    """The settings that were given for all trials."""
    varied: dict[str, list[Any]]
    launcher: str | None
    overwrite_report: bool
    job: int | None
    """Which choice of the ranks and devices this process is to run, if another has started it."""

    def launch_command(self, ranks: int) -> list[str]:
        return shlex.split((self.launcher or "").replace("{ranks}", str(ranks)))


def parse_sweep(argv: Sequence[str]) -> Sweep:
    about = (
        "Train a run for each combination of some settings, and choose the best by its validation score. The same "
        "command again finishes what is missing."
    )
    flags = {name: each for name, each in training_flags().items() if name not in _NOT_FOR_SWEEPS}
    parser = command_parser(Parser, "sweep", "--out DIR --vary FLAG VALUE [VALUE ...] [options]", about, {})
    own = parser.add_argument_group("the sweep")
    own.add_argument("--out", metavar="DIR", help="for the runs, sweep.json and report.html")
    own.add_argument(
        "--vary",
        nargs="+",
        action="append",
        metavar=("FLAG", "VALUE"),
        help="a flag without its dashes, and its values: lr 0.1 0.01, seed 0..4, split all, residual on off, nproc 1 2",
    )
    own.add_argument("--launcher", metavar="COMMAND", help="starts the ranks of nproc, such as 'srun -n {ranks}'")
    own.add_argument("--overwrite-report", action="store_true", help="as --overwrite of dgcn report")
    own.add_argument("--config", metavar="FILE", help="shared flags as JSON or TOML, or a run; flags win")
    own.add_argument("--job", type=int, help=argparse.SUPPRESS)
    add_flags(parser, flags)
    shared = given_flags(parser, argv)
    out, axes, launcher, overwrite, job = (
        shared.pop(name, None) for name in ("out", "vary", "launcher", "overwrite_report", "job")
    )
    if not out or not axes:
        raise UsageError("a sweep needs a folder and something to vary, as in --out runs/sweep --vary lr 0.01 0.001")
    varied: dict[str, list[Any]] = {}
    for name, values in map(_axis, axes):
        if name in varied or name in shared:
            raise UsageError(f"{spelled(name)} is given twice; put all its values after one --vary")
        varied[name] = values
    sweep = Sweep(Path(out).expanduser(), shared, varied, launcher, bool(overwrite), job)
    if launcher is not None:
        if "{ranks}" not in launcher or "nproc" not in shared | varied:
            raise UsageError("--launcher must say with {ranks} where the count goes that --nproc or --vary nproc gives")
        try:
            sweep.launch_command(1)
        except ValueError as error:
            raise UsageError(f"--launcher is not a command: {error}") from None
    return sweep


def _axis(words: list[str]) -> tuple[str, list[Any]]:
    key, *texts = words
    (name,) = checked_settings({key: None})
    if name in _NOT_FOR_SWEEPS or name in training_flags(Tag.ONE_OFF):
        raise UsageError(f"a sweep cannot vary {spelled(name)}")
    if not texts:
        raise UsageError(f"--vary {key} needs values, as in --vary lr 0.01 0.001")
    if (name, texts) == ("split", [ALL_SPLITS]):
        return name, texts
    flag, values = training_flags()[name], list[Any]()
    for text in texts:
        if span := re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", text):
            if not 0 <= int(span[2]) - int(span[1]) < MOST_TRIALS:
                raise UsageError(f"{text} is not a range of 1 to {MOST_TRIALS:,} values")
            values += range(int(span[1]), int(span[2]) + 1)
        else:
            values.append(_TRUTHS.get(text.lower(), text) if flag.takes in (SWITCH, ON_OFF) else text)
    return name, [flag.checked(value, f"--vary {key}") for value in values]
