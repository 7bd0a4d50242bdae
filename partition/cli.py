"""`python -m dgcn.partition`: write a store, verify one, or report on it for a grid."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dgcn.arguments import at_least, planned_grid, planned_ranks
from dgcn.errors import DgcnError, UsageError
from dgcn.partition.progress import Progress
from dgcn.partition.request import GraphRequest, add_graph_arguments
from dgcn.shape import GridShape
from dgcn.stdout import say

if TYPE_CHECKING:
    from dgcn.partition.store import Store


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="dgcn partition",
        usage="%(prog)s (--graph NAME|PATH | --edges F [--features F] [--labels F]) [--out STORE] [options]",
        description="Turn graph files into one store that serves every grid, or report on an existing store.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="STORE", help="the folder to write (the cache, where dgcn train finds it)")
    add("--overwrite", action="store_true", help="replace the store that is in STORE")
    add("--verify", action="store_true", help="read the store back and check its checksums")
    add("--quiet", action="store_true", help="print only errors")
    add = parser.add_argument_group("report").add_argument
    add("--grid", type=_grid, metavar="RxC|N", help="report blocks, traffic and memory for this grid or rank count")
    add("--picture", metavar="PNG", help="the block picture (STORE/blocks-RxC.png; for an existing store, here)")
    add("--layers", type=at_least(1, below=1000), default=2, metavar="N", help="for the prediction (%(default)s)")
    add("--hidden", type=at_least(1), default=256, metavar="N", help="for the prediction (%(default)s)")
    add_graph_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with _terminating_cleanly():
            _run(make_parser().parse_args(argv))
    except DgcnError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        return 130
    return 0


def _run(arguments: argparse.Namespace) -> None:
    from dgcn.cost import Workload
    from dgcn.partition.report import describe_grid, describe_store

    def show(lines: Iterable[tuple[str, str]]) -> None:
        for title, text in lines:
            if not arguments.quiet:
                say(f"{title:<11}{text}")

    if arguments.picture and arguments.grid is None:
        raise UsageError("--picture needs --grid")
    grid, progress = arguments.grid, Progress(not arguments.quiet)
    store = _obtain_store(GraphRequest.from_arguments(arguments), arguments, progress)
    show(describe_store(store))
    if arguments.verify:
        store.verify(progress)
        show([("verified", "every checksum matches")])
    if grid is not None:
        name = f"blocks-{grid}.png"
        default = store.path / name if arguments.out else Path(f"{store.path.resolve().name}-{name}")
        picture = Path(arguments.picture).expanduser() if arguments.picture else default
        show(describe_grid(store, grid, Workload(layers=arguments.layers, hidden=arguments.hidden), picture, progress))


def _obtain_store(request: GraphRequest, arguments: argparse.Namespace, progress: Progress) -> Store:
    from dgcn.partition.cache import ensure_store, metis_parts
    from dgcn.partition.ready import ready_store

    grid = GridShape(arguments.grid, 1) if isinstance(arguments.grid, int) else arguments.grid
    if arguments.out is None:
        return ensure_store(request, grid=grid, show_progress=progress.shown)
    from dgcn.partition.build import write_store

    out = Path(arguments.out).expanduser().resolve()
    ready = ready_store(request, grid)
    if ready is not None and ready.path.resolve() == out:
        return ready
    _check_replaceable(out, request, arguments.overwrite)
    return write_store(request, out, parts=metis_parts(request, grid), progress=progress)


def _check_replaceable(out: Path, request: GraphRequest, overwrite: bool) -> None:
    from dgcn.partition.store import foreign_files, is_store

    if not out.exists() or (out.is_dir() and not os.listdir(out) and out != Path.cwd()):
        return
    if not is_store(out):
        raise UsageError(f"{out} exists and is not a store; choose a new folder for --out")
    if not overwrite:
        raise UsageError(
            f"{out} already holds a store; replace it with --overwrite, or report on it with --graph {out}"
        )
    given = (Path(text).expanduser().resolve() for text in request.paths if text != request.graph)
    if kept := [*foreign_files(out), *(path for path in given if out in path.parents)]:
        raise UsageError(f"replacing the store {out} would delete {kept[0]}; move that first")


def _grid(text: str) -> GridShape | int:
    return planned_ranks(int(text)) if text.isdecimal() else planned_grid(text)


@contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """A scheduler's SIGTERM removes the partial files, as Ctrl-C does."""
    try:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    except ValueError:  # Not the main thread.
        previous = None
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
