"""`python -m dgcn.partition`: write a store, verify one, or report on it for a grid."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dgcn._util.arguments import MOST_PLANNED_RANKS, PLANNED_RANKS, POSITIVE, Value, at_least, options_from
from dgcn._util.flags import Settings, command_parser, declared, flag
from dgcn._util.outputs import refuse_to_replace
from dgcn._util.stdout import say
from dgcn._util.units import printable
from dgcn.errors import DgcnError, UsageError
from dgcn.layout import GridShape
from dgcn.partition.progress import Progress
from dgcn.partition.request import GraphRequest

if TYPE_CHECKING:
    from dgcn.partition.report import Forecast
    from dgcn.partition.store import Store

_LAYERS, _HIDDEN = 2, 256
_GRID = Value(
    "RxC|N",
    f"a grid or a count of {PLANNED_RANKS}",
    lambda text: int(text) if text.isdecimal() else GridShape.parse(text),
    lambda grid: 1 <= (grid if isinstance(grid, int) else grid.size) <= MOST_PLANNED_RANKS,
)


@dataclass(frozen=True)
class _StoreOptions(Settings):
    out: str | None = flag(
        None, "the folder to write (the cache, where dgcn train finds it)", Value("STORE"), group="output"
    )
    overwrite: bool = flag(False, "replace the store in STORE, and a picture that dgcn did not draw")
    dry_run: bool = flag(False, "show how each file will be read, from its first rows, and write nothing")
    verify: bool = flag(False, "read the store back and check its checksums")
    quiet: bool = flag(False, "print only warnings and errors")

    grid: GridShape | int | None = flag(  # noqa: RUF009
        None, "blocks, traffic and memory for this grid or rank count", _GRID, group="report"
    )
    picture: str | None = flag(
        None, "the block picture (STORE/blocks-RxC.png; for an existing store, here)", Value("PNG")
    )
    layers: int | None = flag(None, f"for the prediction ({_LAYERS})", at_least(1, below=1000))
    hidden: int | None = flag(None, f"for the prediction ({_HIDDEN})", POSITIVE)


Forecaster = Callable[["Store", GridShape | int, int, int], "Forecast"]
"""Takes the store, --grid, --layers and --hidden."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def make_parser() -> argparse.ArgumentParser:
    usage = "(--graph NAME|PATH | --edges F [--features F] [--labels F]) [--out STORE] [options]"
    about = "Turn graph files into one store that serves every grid, or report on an existing store."
    return command_parser(_Parser, "partition", usage, about, declared(_StoreOptions, GraphRequest))


def run(argv: Sequence[str] | None, forecast: Forecaster) -> int:
    try:
        with _terminating_cleanly():
            _run(make_parser().parse_args(argv), forecast)
    except DgcnError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as error:
        print("; ".join(["error: interrupted", *error.args]), file=sys.stderr)
        return 130
    return 0


def _run(arguments: argparse.Namespace, forecast: Forecaster) -> None:
    from dgcn.partition.report import describe_grid, describe_store

    def show(lines: Iterable[tuple[str, str]]) -> None:
        for title, text in lines:
            if not arguments.quiet:
                say(f"{title:<11}{text}")

    _refuse_idle_flags(arguments)
    request, progress = options_from(GraphRequest, arguments), Progress(not arguments.quiet)
    request.check()
    if arguments.dry_run:
        from dgcn.partition.preview import preview

        if request.graph and not request.is_path(request.graph):
            raise UsageError(f"--dry-run is for files that you name, and {request.graph} has a known layout")
        return show((title, printable(text)) for title, text in preview(request))
    out = None if arguments.out is None else Path(os.path.realpath(os.path.expanduser(arguments.out)))
    picture = None if arguments.grid is None else _choose_picture(request, out, arguments)
    store = _obtain_store(request, out, arguments, progress)
    show(describe_store(store))
    for warning in store.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if arguments.verify:
        store.verify(progress)
        show([("verified", "every checksum matches")])
    if arguments.grid is not None:
        chosen = forecast(store, arguments.grid, arguments.layers or _LAYERS, arguments.hidden or _HIDDEN)
        show(describe_grid(store, chosen, picture, arguments.overwrite, progress))


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    for name in ("verify", "grid", "quiet"):
        if getattr(arguments, name) and arguments.dry_run:
            raise UsageError(f"--dry-run only prints how the files will be read; leave out --{name}")
    for name in ("picture", "layers", "hidden"):
        if getattr(arguments, name) is not None and arguments.grid is None:
            raise UsageError(f"--{name} needs --grid")
    for name in ("layers", "hidden"):
        if getattr(arguments, name) is not None and arguments.quiet and isinstance(arguments.grid, GridShape):
            raise UsageError(f"--{name} changes only the prediction, which --quiet hides")
    if arguments.overwrite and arguments.out is None and arguments.grid is None:
        raise UsageError("--overwrite needs --out, or --grid for a picture; the cache renews itself")
    if "" in (arguments.out, arguments.picture):
        raise UsageError(f"--{'out' if arguments.out == '' else 'picture'} needs a name")


def _choose_picture(request: GraphRequest, out: Path | None, arguments: argparse.Namespace) -> Path:
    from dgcn.partition.cache import short_name
    from dgcn.partition.store import is_store
    from dgcn.partition.writer import PICTURE

    name = f"blocks-{arguments.grid}.png"
    default = Path(f"{short_name(request)}-{name}") if out is None else out / name
    picture = Path(arguments.picture or default).expanduser()
    target = Path(os.path.realpath(picture))
    if target == out or (target.suffix != ".png" and (target.parent == out or is_store(target.parent))):
        raise UsageError(f"{picture} is in a store's place; name another file with --picture")
    if picture.exists():
        named = [request.root] if request.graph and not request.is_path(request.graph) else []
        for source in (os.path.realpath(os.path.expanduser(text)) for text in (*request.paths, *named)):
            is_input = any(str(path) == source or fnmatch(str(path), source) for path in (target, *target.parents))
            if is_input and target.suffix != ".png":
                raise UsageError(f"{picture} is one of the graph's files; name another with --picture")
    refuse_to_replace({picture: PICTURE}, arguments.overwrite)
    return picture


def _obtain_store(request: GraphRequest, out: Path | None, arguments: argparse.Namespace, progress: Progress) -> Store:
    from dgcn.partition.cache import ensure_store, metis_parts
    from dgcn.partition.ready import ready_store

    grid = GridShape(arguments.grid, 1) if isinstance(arguments.grid, int) else arguments.grid
    if out is None:
        return ensure_store(request, grid=grid, show_progress=progress.shown)
    from dgcn.partition.build import write_store

    ready = ready_store(request, grid)
    if ready is not None and ready.path.resolve() == out:
        return ready
    _check_out(out, request, arguments.overwrite)
    return write_store(request, out, parts=metis_parts(request, grid), progress=progress)


def _check_out(out: Path, request: GraphRequest, overwrite: bool) -> None:
    from dgcn.partition.ready import ready_store
    from dgcn.partition.store import is_store
    from dgcn.partition.writer import check_replaceable

    if is_store(out) and not overwrite:
        raise UsageError(
            f"{out} already holds a store; replace it with --overwrite, or report on it with --graph {out}"
        )
    try:
        check_replaceable(out)
    except OSError as error:
        raise UsageError(f"cannot write the store {out}: {error.strerror}") from None
    if out == Path.cwd():
        raise UsageError(f"writing a store replaces its folder, and {out} is the current one; choose another --out")
    for source in (Path(os.path.realpath(os.path.expanduser(text))) for text in request.paths):
        # A new order loses nothing.
        if out in source.parents or (source == out and not ready_store(replace(request, order=None), None)):
            raise UsageError(f"replacing the store {out} would delete its own source, {source}; choose another --out")


@contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """A scheduler's SIGTERM and a closed terminal put the partial files in order, as Ctrl-C does."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            with suppress(ValueError):  # Not the main thread.
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
