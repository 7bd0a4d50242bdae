"""CAGNET's command line, rewritten as ours before the parser sees it. Free of torch."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dgcn._util.stdout import say
from dgcn.errors import UsageError
from dgcn.partition.request import GraphRequest

PRESET = "--schedule classic --order natural --layers 2 --no-bias --dropout 0 --init uniform --divide-features"

_RENAMED = {
    "--graphname": "--graph",
    "--midlayer": "--hidden",
    "--runcount": "--runs",
    "--accperrank": "--gpus-per-node",
}
_SWITCHES = {
    "--timing": {"true": "--timing", "false": "--no-timing"},
    "--normalization": {"true": "--normalize-adjacency", "false": "--no-normalize-adjacency"},
    "--activations": {"true": "--activation=relu", "false": "--activation=none"},
    "--accuracy": {"true": "--eval-every=1", "false": "--eval-every=0"},
}
_IGNORED = ("--local_rank", "--local-rank")
"""Every launcher that passes it also describes the rank in the environment."""


@dataclass(frozen=True)
class CommandLine:
    arguments: list[str]
    notes: tuple[str, ...]
    download: bool
    """Whether to fetch the graph and stop."""


def add_cagnet_arguments(parser: argparse.ArgumentParser) -> None:
    renamed = ", ".join(f"{theirs} ({ours})" for theirs, ours in _RENAMED.items())
    aliases = f"Also accepted: {renamed}, {_IGNORED[0]}, and {', '.join(_SWITCHES)} and --download with True or False."
    parser.add_argument_group("CAGNET", aliases).add_argument(
        "--preset", choices=["cagnet"], default=argparse.SUPPRESS, help=f"stands for {PRESET}; other flags win"
    )


def translate(argv: Sequence[str]) -> CommandLine:
    arguments: list[str] = []
    aliases: list[str] = []
    preset = download = False
    for flag, value, words in _group(argv):
        if flag in _RENAMED:
            arguments.append(f"{_RENAMED[flag]}={_required(flag, value)}")
        elif flag in _SWITCHES and (flag, value) != ("--timing", None):
            arguments.append(_SWITCHES[flag][_truth(flag, value)])
        elif flag == "--download":
            download = value is None or _truth(flag, value) == "true"
        elif flag == "--replication":
            raise UsageError("--replication belongs to CAGNET's 1.5D algorithm, and this is the 2D one; leave it out")
        elif flag not in _IGNORED:
            preset |= (flag, value) == ("--preset", "cagnet")
            arguments += words
            continue
        aliases.append(flag)
    return CommandLine(arguments, _notes(aliases, preset), download)


def download(request: GraphRequest) -> int:
    from dgcn.partition import fetch

    folder = fetch(request, show_progress=True)
    say(f"{request.graph} is in {folder}" if folder else "nothing to download: only named datasets are fetched")
    return 0


def _group(argv: Sequence[str]) -> Iterator[tuple[str, str | None, Sequence[str]]]:
    """Each flag, its value from `--flag=value` or `--flag value`, and the words that spelled them."""
    start = 0
    while start < len(argv):
        flag, joined, value = argv[start].partition("=")
        pair = argv[start : start + 2]
        if not joined and flag.startswith("--") and not pair[-1].startswith(("--", "-h")):
            yield flag, pair[1], pair
            start += 2
        else:
            yield flag, value if joined else None, pair[:1]
            start += 1


def _required(flag: str, value: str | None) -> str:
    if not value:
        raise UsageError(f"{flag} needs a value")
    return value


def _truth(flag: str, value: str | None) -> str:
    if value is None or value.lower() not in ("true", "false"):
        raise UsageError(f"{flag} takes True or False" + ("" if value is None else f", not {value!r}"))
    return value.lower()


def _notes(aliases: list[str], preset: bool) -> tuple[str, ...]:
    notes = []
    if aliases and not preset:
        notes.append(
            f"read CAGNET's {', '.join(dict.fromkeys(aliases))}, but dgcn's defaults stand for the schedule and the "
            "model; add --preset cagnet for CAGNET's set-up"
        )
    if "--accperrank" in aliases:
        notes.append("--accperrank limits the GPUs used on each host; without GPUs, the run is on the CPU")
    return tuple(notes)
