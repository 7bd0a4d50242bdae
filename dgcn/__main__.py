"""The `dgcn` command. It loads only the subcommand that was asked for."""

from __future__ import annotations

import difflib
import importlib
import sys
from collections.abc import Sequence

import dgcn
from dgcn._util.stdout import say

_COMMANDS = {
    "before training": {
        "partition": "turn graph files into a store that serves every grid",
        "plan": "predict each grid's traffic and memory",
        "doctor": "check the hosts, devices and links of a job",
    },
    "training": {
        "train": "train on a whole graph, or resume a run",
        "sweep": "train over settings, seeds, splits and rank counts",
    },
    "after training": {
        "predict": "write a run's classes, probabilities or embeddings",
        "evaluate": "score a run on labelled vertices that it has not seen",
        "export": "write a folder that scores a graph with PyG alone",
        "report": "compare runs on one HTML page",
        "cache": "list or clear the stores and set-up that runs have left",
    },
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:2], "--help"]
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        say(f"dgcn {dgcn.__version__}" if name == "--version" else _help())
        return 0
    names = [command for group in _COMMANDS.values() for command in group]
    if name not in names:
        near = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(names)}"
        print(f"error: there is no command {name!r}; {hint}", file=sys.stderr)
        return 2
    return importlib.import_module(f"dgcn.{name}.__main__").main(rest)


def _help() -> str:
    groups = (
        "\n".join([f"{title}:", *(f"  {name:<11}{purpose}" for name, purpose in group.items())])
        for title, group in _COMMANDS.items()
    )
    closing = "dgcn COMMAND --help lists a command's options, and dgcn --version shows the release."
    return "\n\n".join(["usage: dgcn COMMAND [options]", str(dgcn.__doc__).splitlines()[0], *groups, closing])


if __name__ == "__main__":
    sys.exit(main())
