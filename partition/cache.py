"""The store for a request: the one it names, or one in the cache that a child process writes once."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dgcn import __version__
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.partition.download import fetch
from dgcn.partition.paths import cache_folder, locked, source_files
from dgcn.partition.progress import Progress
from dgcn.partition.ready import ready_store
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import FORMAT_VERSION, Store, open_store
from dgcn.shape import GridShape

_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from dgcn.partition.cache import serve; serve()"


def ensure_store(
    request: GraphRequest,
    *,
    grid: GridShape | None = None,
    schema: dict[str, Any] | None = None,
    show_progress: bool = False,
) -> Store:
    """Any number of processes may call this at once.

    Args:
        grid: needed only by the METIS order.
        schema: a trained run's `Store.schema`. The graph gets that run's feature columns, transforms, direction and
            classes, or is refused. It may lack labels and splits.
    """
    request.check()
    if (store := ready_store(request, grid, schema)) is not None:
        return store
    parts, progress = metis_parts(request, grid), Progress(show_progress)
    folder = fetch(request, show_progress=show_progress)
    files = [file for text in (*request.paths, *([str(folder)] if folder else [])) for file in source_files(text)]

    settings = {**asdict(request.absolute()), "root": folder and str(folder.resolve()), "memory": None}
    title = re.sub(r"[^\w.-]+", "_", Path(request.name).name)[:40].lstrip(".") or "graph"
    path = cache_folder() / "stores" / f"{title}-{_digest([settings, parts, schema, FORMAT_VERSION])}"
    stamp = _digest([__version__, *map(_signature, files)])
    if (store := _current(path, stamp)) is None:
        with locked(path.with_name(f"{path.name}.lock"), progress):
            if (store := _current(path, stamp)) is None:
                progress.say(f"writing the store {path}")
                order = {"request": asdict(request), "path": str(path), "parts": parts, "schema": schema}
                _write_in_child({**order, "stamp": stamp, "shown": show_progress})
                store = open_store(path)
    return store


def metis_parts(request: GraphRequest, grid: GridShape | None) -> int | None:
    if request.order != "metis":
        return None
    if grid is None:
        raise UsageError("--order metis cuts the graph for one grid; give it with --grid RxC")
    return grid.size


def serve() -> None:
    """The child process: takes its order from standard input, and answers only if it fails."""
    from dgcn.partition.build import write_store

    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        request, path, progress = GraphRequest(**order.pop("request")), Path(order.pop("path")), order.pop("shown")
        write_store(request, path, progress=Progress(progress), **order)
    except DgcnError as error:
        print(json.dumps([isinstance(error, UsageError), str(error)]))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _write_in_child(order: dict[str, Any]) -> None:
    """The memory that writing takes goes back to the system with the child."""
    command = [sys.executable, "-c", _CHILD, *sys.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdin is not None and child.stdout is not None
        print(json.dumps(order), file=child.stdin, flush=True)
        answer = child.stdout.read()
        status = child.wait()
    if status == 2 and answer:
        is_usage, message = json.loads(answer.splitlines()[-1])
        raise (UsageError if is_usage else DataError)(message)
    if status:
        cause = "was killed, perhaps for lack of memory; lower --memory" if status == -9 else f"ended with {status}"
        raise DataError(f"the process that was writing {order['path']} {cause}")


def _current(path: Path, stamp: str) -> Store | None:
    try:
        store = open_store(path)
    except DataError:
        return None
    return store if store.manifest["stamp"] == stamp else None


def _signature(file: Path) -> list[Any]:
    """The change time catches a file that was replaced by one of the same size and date."""
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
