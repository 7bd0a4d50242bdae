"""The finished steps of writing a store, from which the same command goes on after a kill.

Nothing is forced to the disk, since most of it is soon deleted. Instead all is checked before it is used again.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_intdigest

from dgcn._util.files import json_file, read_json, write_atomically
from dgcn.errors import DataError
from dgcn.partition.chunks import Damage
from dgcn.partition.raw import Context
from dgcn.partition.spill import Spool, spans
from dgcn.partition.stamps import Stamps
from dgcn.partition.store import manifest_checksum
from dgcn.partition.writer import StoreWriter

T = TypeVar("T")

_RECORD = "journal.json"
_PIECE_BYTES = 1 << 22


class _NamedSpool(Spool):
    """Closing it only marks it, since the last finished step may still need it."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike, pieces: Iterable[list[int]] = ()) -> None:
        self.name, self.is_spent = Path(file.name).name, False
        self.pieces = list(pieces)
        """The start, stop and hash of each stretch."""
        super().__init__(file, dtype, max((stop for _, stop, _ in self.pieces), default=0))

    def append(self, values: np.ndarray) -> int:
        values = np.ascontiguousarray(values, self.dtype)
        first = super().append(values)
        for start, stop in spans(len(values), _PIECE_BYTES // self.dtype.itemsize):
            self.pieces.append([first + start, first + stop, xxh3_64_intdigest(values[start:stop].data)])
        return first

    def close(self) -> None:
        self.is_spent = True

    def remove(self) -> None:
        super().close()
        os.unlink(self._file.name)


class Journal(ExitStack):
    """Opening one takes up what an earlier process left in the writer's staging folder, or else clears that away.

    Args:
        order: all that decides the store, but for its source files.
        kinds: the dataclasses and named tuples that steps return, beside arrays, spools and what JSON holds.
    """

    def __init__(self, writer: StoreWriter, context: Context, order: dict[str, Any], kinds: Iterable[type]) -> None:
        super().__init__()
        self.is_kept = False
        """Whether steps are recorded, which a small graph is not worth."""
        self._writer, self._context, self._order = writer, context, manifest_checksum(order)
        self._folder, self._kinds = writer.steps, {kind.__name__: kind for kind in kinds}
        self._steps: dict[str, Any] = {}
        self._spools: dict[str, _NamedSpool] = {}
        if (self._folder / _RECORD).exists():
            try:
                self._take_up(read_json(self._folder / _RECORD))
            except (DataError, Damage, EOFError, OSError) as error:
                context.progress.say(f"starting afresh, and not from the unfinished store: {error}")
                self._steps, self._spools = {}, {}
                self.close()
        if not self._steps:
            writer.is_resumable = False
            shutil.rmtree(self._folder, ignore_errors=True)
            writer.keep_only({})

    def spool(self, dtype: DTypeLike) -> Spool:
        """One that a step may return."""
        if not self.is_kept:
            return self._context.workspace.spool(dtype)
        self._folder.mkdir(exist_ok=True)
        name = os.urandom(8).hex()
        self._spools[name] = _NamedSpool(self.enter_context(open(self._folder / name, "w+b")), dtype)  # noqa: SIM115
        return self._spools[name]

    def step(self, name: str, work: Callable[[], T]) -> T:
        """What `work` returns, or has returned before. The arrays that it writes and its notes are kept with it."""
        context = self._context
        if name in self._steps:
            for text in self._steps[name]["notes"]:
                context.note(text)
            for text in self._steps[name]["warnings"]:
                context.warn(text)
            return self._decoded(self._steps[name]["result"])
        result = work()
        if self.is_kept:
            said = {"notes": context.notes.copy(), "warnings": context.warnings.copy()}
            self._steps[name] = {"result": self._encoded(result), **said}
            self._commit()
        return result

    def _commit(self) -> None:
        needed = {name: spool for name, spool in self._spools.items() if not spool.is_spent}
        record = {
            "order": self._order,
            "stamps": self._context.stamps.answers,
            "steps": self._steps,
            "spools": {name: [spool.dtype.str, spool.pieces] for name, spool in needed.items()},
            "arrays": self._writer.arrays,
        }
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / _RECORD, json_file({**record, "checksum": manifest_checksum(record)}))
        self._writer.is_resumable = True
        for name in self._spools.keys() - needed.keys():
            self._spools.pop(name).remove()

    def _take_up(self, record: dict[str, Any]) -> None:
        if record.get("checksum") != manifest_checksum(record):
            raise DataError("its journal is damaged")
        if record["order"] != self._order:
            raise DataError("it had other flags, or another release wrote it")
        if changed := Stamps(record["stamps"]).first_change():
            raise DataError(f"{changed} has changed")
        self._writer.is_resumable = True
        self._context.progress.say(f"going on with the unfinished store, after {list(record['steps'])[-1]}")
        for name in set(os.listdir(self._folder)) - {_RECORD, *record["spools"]}:
            os.unlink(self._folder / name)
        for name, (dtype, pieces) in record["spools"].items():
            spool = _NamedSpool(self.enter_context(open(self._folder / name, "r+b")), dtype, pieces)  # noqa: SIM115
            if any(xxh3_64_intdigest(spool[start:stop].data) != expected for start, stop, expected in pieces):
                raise DataError("a temporary file is damaged")
            self._spools[name] = spool
        self._writer.keep_only(record["arrays"])
        for question, answers in record["stamps"].items():
            self._context.stamps.answers[question].update(answers)
        self._steps = record["steps"]

    def _encoded(self, value: Any) -> Any:
        """Everything but plain values becomes a list, whose first entry says what it is."""
        if isinstance(value, _NamedSpool):
            return ["spool", value.name]
        if isinstance(value, np.ndarray):
            (spool := self.spool(value.dtype)).append(value)
            return ["array", self._encoded(spool)]
        if isinstance(value, dict):
            return ["dict", *([key, self._encoded(each)] for key, each in value.items())]
        if type(value).__name__ in self._kinds:
            names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
            return [type(value).__name__, *(self._encoded(getattr(value, name)) for name in names)]
        return ["list", *map(self._encoded, value)] if isinstance(value, list | tuple) else value

    def _decoded(self, value: Any) -> Any:
        match value:
            case ["spool", name]:  # One that has gone was used up by a later step, which is not done again either.
                return self._spools.get(name)
            case ["array", spool]:
                return self._decoded(spool)[:]
            case ["dict", *items]:
                return {key: self._decoded(each) for key, each in items}
            case [kind, *parts]:
                parts = list(map(self._decoded, parts))
                return parts if kind == "list" else self._kinds[kind](*parts)
        return value
