"""The store for a request: the one it names, or one in the cache that a child process writes once.

Each request has an index file, which names its latest store and holds the stamps of that store's sources. A store is
named after its contents, so changed sources give another one, and the runs that use the earlier one keep it.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dgcn import __version__
from dgcn._util.files import json_file, read_json, write_atomically
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.layout import GridShape
from dgcn.partition.cache_folder import locked, private_folder
from dgcn.partition.download import fetch
from dgcn.partition.progress import Progress
from dgcn.partition.ready import ready_store
from dgcn.partition.request import GraphRequest
from dgcn.partition.stamps import Stamps
from dgcn.partition.store import FORMAT_VERSION, MANIFEST, Store, manifest_checksum, open_store

_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from dgcn.partition.cache import serve; serve()"


def ensure_store(
    request: GraphRequest,
    *,
    grid: GridShape | None = None,
    schema: dict[str, Any] | None = None,
    show_progress: bool = False,
) -> Store:
    """The store that a request names, or else one in the cache, which is written if it is missing or out of date.

    Any number of processes may call this at once. One writes the store, and the others wait for it.

    Args:
        request: the graph, and how to read its files.
        grid: a grid's `shape`, needed only by the METIS order.
        schema: the `schema` of a trained run's store. The graph gets that run's feature columns, transforms, direction
            and classes, or is refused. It may lack labels and splits.
        show_progress: report downloading and writing on standard error.

    Returns:
        The open store, as from `open_store`.
    """
    request.check()
    if (store := ready_store(request, grid, schema)) is not None:
        return store
    parts, progress = metis_parts(request, grid), Progress(show_progress)
    folder = fetch(request, show_progress=show_progress)
    settings = {**asdict(request.absolute()), "root": folder and str(folder.resolve()), "memory": None}
    targets = [os.path.realpath(os.path.expanduser(text)) for text in request.paths]
    name = f"{short_name(request)}-{_digest([settings, targets, parts, schema, FORMAT_VERSION])}"
    index = private_folder("stores") / f"{name}.json"
    if (store := _current(index)) is None:
        with locked(index.with_suffix(".held"), progress):
            if (store := _current(index)) is None:
                # Of a missing file, the reader's refusal is all that there is to say.
                if all(os.path.exists(target) or glob.glob(target) for target in targets):
                    progress.say(f"writing the store of {request.name} in {index.parent}")
                order = {"request": asdict(request), "parts": parts, "schema": schema, "shown": show_progress}
                store = _write_entry(index, order)
    return store


def short_name(request: GraphRequest) -> str:
    """The graph's name, fit to begin a file's."""
    return re.sub(r"[^\w.-]+", "_", os.path.basename(os.path.abspath(request.name)))[:40].lstrip(".") or "graph"


def metis_parts(request: GraphRequest, grid: GridShape | None) -> int | None:
    if request.order != "metis":
        return None
    if grid is None:
        raise UsageError("--order metis cuts the graph for one grid; give it with --grid RxC")
    return grid.size


def serve() -> None:
    """The child process: takes its order from standard input, and answers with the stamps or an error."""
    from dgcn.partition.build import write_store

    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        request, path, progress = GraphRequest(**order.pop("request")), Path(order.pop("path")), order.pop("shown")
        write_store(request, path, progress=Progress(progress), stamps=(stamps := Stamps()), **order)
        print(json.dumps(stamps.answers))
    except DgcnError as error:
        print(json.dumps([isinstance(error, UsageError), str(error)]))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _write_entry(index: Path, order: dict[str, Any]) -> Store:
    fresh = index.with_suffix(".new")
    shutil.rmtree(fresh, ignore_errors=True)
    stamps = _write_in_child({**order, "path": str(fresh)})
    # The notes spell paths as the flags did, which makes no other graph.
    contents = manifest_checksum({**open_store(fresh).manifest, "notes": None, "warnings": None})
    path = index.with_name(f"{index.stem}-{contents[:16]}")
    try:
        if _is_sound(path):
            (fresh / MANIFEST).replace(path / MANIFEST)
            shutil.rmtree(fresh)
        else:
            shutil.rmtree(path, ignore_errors=True)
            fresh.rename(path)
    except OSError as error:
        raise DataError(f"cannot write the store {path}: {error.strerror}") from None
    entry = {"version": __version__, "store": path.name, "stamps": stamps}
    write_atomically(index, json_file({**entry, "checksum": manifest_checksum(entry)}))
    return open_store(path)


def _write_in_child(order: dict[str, Any]) -> dict[str, Any]:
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
    return json.loads(answer.splitlines()[-1])


def _current(index: Path) -> Store | None:
    try:
        entry = read_json(index)
        if entry.get("checksum") != manifest_checksum(entry) or entry["version"] != __version__:
            return None
        return None if Stamps(entry["stamps"]).first_change() else open_store(index.with_name(entry["store"]))
    except DataError:
        return None


def _is_sound(path: Path) -> bool:
    try:
        open_store(path).verify()
    except DataError:
        return False
    return True


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
