"""The folder of an export. It appears whole, once its sample has passed, or not at all."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dgcn._util.files import json_file, read_json, write_error
from dgcn._util.named_code import NamedClass
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.export import scorer
from dgcn.export.plain import Plain
from dgcn.export.sample import write_sample
from dgcn.export.scorer.command import SAMPLE, check
from dgcn.export.scorer.model import CODE, DESCRIPTION, IDS, WEIGHTS
from dgcn.runs.record import MODEL
from dgcn.trained.run import TrainedRun

_SCRIPT = '''"""Scores a graph with the model in this folder; see --help. It needs torch and torch_geometric."""

import sys
from pathlib import Path

from scorer.command import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
'''


def write_export(run: TrainedRun, out: Path, overwrite: bool) -> None:
    run.require_finished()
    if "sides" in run.record.schema and run.record.schema["features"]["random_seed"] is None:
        raise UsageError("an export cannot read the features of a bipartite graph; use dgcn.load(RUN).model")
    _refuse_to_replace(out, overwrite)
    plain = Plain.of(run)
    with _becoming(out, overwrite) as folder:
        about = plain.about | ({"users": _copy_code(run, folder / CODE)} if run.named else {})
        shutil.copytree(Path(scorer.__file__).parent, folder / "scorer", ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "score.py").write_text(_SCRIPT)
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in plain.weights.items()}
        np.savez(folder / WEIGHTS, **arrays)
        if plain.ids is not None:
            (folder / IDS).write_bytes(json_file(plain.ids))
        write_sample(run, plain, folder / SAMPLE)
        (folder / DESCRIPTION).write_bytes(json_file(about | {"files": _files(folder)}))
        try:
            check(folder)
        except ValueError as error:
            raise DgcnError(f"{run.path} cannot be exported, since it fails its own check in PyG: {error}") from None
        for bits in (0o070, 0o007):  # It is no more readable than the weights were.
            if not all(path.stat().st_mode & bits & 0o444 for path in (run.path, run.path / MODEL)):
                folder.chmod(folder.stat().st_mode & ~bits)


def _files(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.as_posix() for path in paths if "__pycache__" not in path.parts and str(path) != DESCRIPTION)


def _refuse_to_replace(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    ours = None
    with suppress(DataError):
        ours = read_json(out / DESCRIPTION).get("files")
    if not isinstance(ours, list):
        raise UsageError(f"{out} exists, and is not an export; choose another --out")
    if others := [name for name in _files(out) if name not in ours]:
        raise UsageError(f"{out} holds {others[0]}, which is no part of its export; move it, or choose another --out")
    if not overwrite:
        raise UsageError(f"{out} holds an export; add --overwrite to replace it, or choose another --out")


@contextmanager
def _becoming(out: Path, overwrite: bool) -> Iterator[Path]:
    place = out.resolve()
    if place == Path.cwd():
        raise UsageError("--out is the current folder; name a new one")
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{place.name}.", place.parent) as scratch:
            (folder := Path(scratch, "new")).mkdir()
            yield folder
            _refuse_to_replace(out, overwrite)  # A file may have appeared during the work.
            if place.exists():
                place.rename(Path(scratch, "old"))
            folder.rename(place)
    except OSError as error:
        raise write_error(out, error) from None


def _copy_code(run: TrainedRun, folder: Path) -> dict[str, str]:
    """Returns how the scorer is to build the model."""
    assert run.named is not None and run.users is not None
    for name, source in _own_files(run.named).items():
        if re.search(rb"^(import|from) dgcn\b", source.read_bytes(), re.MULTILINE):
            raise UsageError(f"{source} imports dgcn, which an export must do without; put the model in its own file")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    home = run.named.file.name if run.named.file else run.named.home
    return {"home": home, "name": run.named.name, "arguments": repr(run.users.arguments)}


def _own_files(named: NamedClass) -> dict[Path, Path]:
    """The class's file, and the modules that have been imported from its folder, each under its path from there."""
    root = named.file.parent if named.file else Path.cwd()
    files = {Path(named.file.name): named.file} if named.file else {}
    for name, module in list(sys.modules.items()):
        stem = Path(*name.split("."))
        for path in (Path(f"{stem}.py"), stem / "__init__.py"):
            if getattr(module, "__dict__", {}).get("__file__") == str(root / path) and stem.parts[0] != "dgcn":
                files[path] = root / path
    return files
