"""The RUN folder. Only rank 0 touches it, so the ranks need no shared file system."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import BinaryIO

from dgcn._util.access import Access
from dgcn._util.files import intended_name, write_error
from dgcn.config.run import OutputOptions
from dgcn.errors import DgcnError, UsageError
from dgcn.runs.checkpoints import Checkpoint, checkpoint_file, checkpoint_name, epoch_of
from dgcn.runs.held_folder import DAMAGED, HeldFolder
from dgcn.runs.metrics_file import Line, MetricsFile
from dgcn.runs.record import CHECKPOINTS, CONFIG, METRICS, MODEL, RECORD, SEEN, SUMMARY, TENSORBOARD
from dgcn.runs.tensorboard_log import event_file_name, is_our_event_file

_OURS = (SUMMARY, MODEL, CHECKPOINTS, TENSORBOARD, METRICS, SEEN, CONFIG, RECORD)
"""In the order of removal, so that a kill half way leaves no summary of weights that have gone."""
_SAME_DATA = {MODEL: CHECKPOINTS, CHECKPOINTS: MODEL, TENSORBOARD: METRICS, SEEN: RECORD, SUMMARY: RECORD}
"""The first file of its kind is as private as the files that already hold such data."""
_KEPT_CHECKPOINTS = 2

Files = Mapping[str, Callable[[], bytes | Iterable[bytes]]]
"""What makes the contents, by name. It is called again if writing has failed."""


class RunFolder:
    """A folder that this job alone may write, until `close`."""

    def __init__(self, options: OutputOptions, graph_name: str, warn: Callable[[str], None]) -> None:
        path = _fresh_folder(graph_name) if options.out is None else Path(options.out).expanduser()
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out {path} is a file, not a folder")
        self._options = options
        self._made_here = options.out is None or not path.exists()
        self._held = HeldFolder(path)
        self._metrics = MetricsFile(self._held, warn)
        self._unwritten: list[Line] = []
        self._postponed: Files | None = None
        self._earlier_access: dict[str, Access | None] = {}
        try:
            self._refuse_to_destroy()
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> Path:
        """For reading and for messages. Writing goes through the methods, which cannot reach another job's folder."""
        return self._held.path

    def begin(self, files: Files, epoch: int) -> list[Line]:
        """Write the `files` that describe a run that has done `epoch` epochs, and return those epochs' metrics.

        A run that --overwrite replaces stays whole until the new one has something to write.
        """
        self._held.require_held()
        if self._options.overwrite and any(map(self._files, _OURS)):
            self._postponed = files
            return []
        return self._begin(files, epoch)

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        self._replace_earlier_run()
        self._write(name, content)

    def save(self, checkpoint: Checkpoint) -> None:
        """Older checkpoints go only once this one is safely on disk."""
        name = f"{CHECKPOINTS}/{checkpoint_name(checkpoint.epoch)}"
        self.write(name, checkpoint_file(checkpoint))
        for outdated in [other for other in self._files(CHECKPOINTS) if other <= name][:-_KEPT_CHECKPOINTS]:
            self._held.remove(outdated)

    def new_event_file(self) -> BinaryIO:
        name = f"{TENSORBOARD}/{event_file_name()}"
        self.write(name, b"")
        return self._held.open(name)

    @property
    def behind(self) -> bool:
        """Whether some metrics could not be written."""
        return bool(self._unwritten)

    def append_metrics(self, line: Line) -> None:
        """Never fails, since the other ranks would not know; `sync_metrics` tries again, and does."""
        self._unwritten.append(line)
        with suppress(DgcnError):
            self._write_metrics(sync=False)

    def sync_metrics(self) -> None:
        self._write_metrics(sync=True)

    def close(self) -> None:
        self._metrics.close()
        self._held.close(remove_if_empty=self._made_here)

    def _refuse_to_destroy(self) -> None:
        path, options = self.path, self._options
        present = [name for name in _OURS if os.path.lexists(path / name)]
        # Other programs also write a config.json and checkpoints, which not even --overwrite may remove.
        record = self._held.read(RECORD) if self._files(RECORD) else b""
        is_run = (b'"format_version"' in record and b'"fingerprint"' in record) or self._files(CHECKPOINTS)
        if present and not is_run:
            raise UsageError(f"{path} is not a run folder, but holds {present[0]}; choose another --out")
        if present and not (options.overwrite or options.resume):
            remedy = "add --resume to continue it, --overwrite to replace it, or choose another --out"
            raise UsageError(f"{path} already holds a run; {remedy}")
        for name in (name for name in present if name != TENSORBOARD or options.tensorboard):
            if (path / name).is_dir() != (name in (CHECKPOINTS, TENSORBOARD)):
                raise UsageError(f"{path / name} is in the way of the run's own; move it, or choose another --out")
        if options.overwrite:
            self._refuse_to_overwrite_others()

    def _refuse_to_overwrite_others(self) -> None:
        path, doomed = self.path, self._run_files()
        if (origin := self._options.init_from) is not None:
            source = Path(origin).expanduser()
            sources = [source, source / MODEL, source / RECORD, *(source / CHECKPOINTS).glob("*")]
            needed = {_entry(way) for file in sources if file.is_file() for way in (file, file.resolve())}
            if needed & {_entry(path / name) for name in doomed}:
                raise UsageError(f"--overwrite would destroy {origin}, which --init-from reads; choose another --out")
        for name in (CHECKPOINTS, TENSORBOARD):
            if (path / name).is_symlink() and any(_kind(file) == name for file in doomed):
                cause = f"{path / name} is a link to files that may be another run's, so --overwrite leaves them"
                raise UsageError(f"{cause}; remove the link or those files first")

    def _files(self, kind: str) -> list[str]:
        """What dgcn wrote under one of its names, oldest first."""
        if kind == CHECKPOINTS:
            return [name for name in self._held.files(kind) if epoch_of(name) is not None]
        if kind == TENSORBOARD:
            return [name for name in self._held.files(kind) if is_our_event_file(name, self._held.read)]
        return [name for name in self._held.files() if name == kind]

    def _run_files(self) -> list[str]:
        damaged = rf"(.*?)(\.[0-9]+)?{re.escape(DAMAGED)}"
        matches = (re.fullmatch(damaged, name) for name in self._held.files(CHECKPOINTS))
        set_aside = [match[0] for match in matches if match and epoch_of(f"{match[1]}.safetensors") is not None]
        return [*set_aside, *(name for kind in _OURS for name in self._files(kind))]

    def _begin(self, files: Files, epoch: int) -> list[Line]:
        self._earlier_access = {kind: self._access(kind) for kind in _OURS}
        for name in (*self._held.files(), *self._held.files(CHECKPOINTS)):
            if (intended := intended_name(name)) and (intended in _OURS or epoch_of(intended) is not None):
                self._held.remove(name)
        if self._options.overwrite:
            for name in self._run_files():
                if name != RECORD:  # it marks the folder as a run, in case the job is killed here
                    self._held.remove(name)
        for name, content in files.items():
            self._write(name, content())
        # Checkpoints newer than the one that the run resumes from are damaged, and must not count among those kept.
        for name in self._files(CHECKPOINTS):
            if (epoch_of(name) or 0) > epoch:
                self._held.set_aside(name)
        return self._metrics.begin(epoch, self._access(METRICS))

    def _replace_earlier_run(self) -> None:
        if self._postponed is not None:
            self._begin(self._postponed, 0)
            self._postponed = None

    def _write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        kind = _kind(name)
        self._held.write(name, content, self._access(kind) or self._access(_SAME_DATA.get(kind, kind)))

    def _access(self, kind: str) -> Access | None:
        files = self._files(kind)
        return self._held.access(files[-1]) if files else self._earlier_access.get(kind)

    def _write_metrics(self, *, sync: bool) -> None:
        try:
            self._replace_earlier_run()
            self._metrics.append(self._unwritten, sync=sync)
        except OSError as error:
            raise write_error(self.path / (error.filename or METRICS), error) from None
        self._unwritten.clear()


def _kind(name: str) -> str:
    return PurePath(name).parts[0]


def _entry(path: Path) -> tuple[int, int, int]:
    """Equal for every spelling of a path, but not for a hard link in another folder, which outlives its removal."""
    folder = path.parent.stat()
    return folder.st_dev, folder.st_ino, path.lstat().st_ino


def _fresh_folder(graph_name: str) -> Path:
    label = re.sub(r"[^\w-]+", "-", Path(graph_name).name.split(".")[0]).strip("-")[:40] or "graph"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
