"""Prediction files, written piece by piece. A file appears whole or not at all."""

from __future__ import annotations

import gzip
import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dgcn._util.outputs import doubt_about, refuse_to_replace, writing
from dgcn._util.spreadsheet import csv_header, csv_rows, first_convertible, first_formula
from dgcn._util.units import readable_bytes
from dgcn.comm import Communicator, gather_json
from dgcn.errors import UsageError
from dgcn.predict.columns import Columns
from dgcn.predict.options import ResultOptions
from dgcn.predict.stream import Rows

PREDICTIONS = "predictions"

_WASTE = 8
_HARMLESS_BYTES = 64 << 20
_PADDED_BYTES_AT_ONCE = 4 << 20


class Lengths(NamedTuple):
    """Of a column of text, in characters. An .npy file pads every row to the longest, at four bytes a character."""

    rows: int
    usual: float
    longest: int

    @classmethod
    def of_ids(cls, world: Communicator, ids: pa.Array) -> Lengths:
        """Collective."""
        own = np.zeros(1, int) if pa.types.is_integer(ids.type) else pc.utf8_length(ids).to_numpy()
        by_rank = np.array(gather_json(world, [len(ids), int(own.sum()), int(own.max(initial=0))]))
        rows, characters, _ = by_rank.sum(0).tolist()
        return cls(rows, characters / rows, int(by_rank[:, 2].max()))

    @property
    def padded_bytes(self) -> int:
        return 4 * self.rows * self.longest

    @property
    def is_wasteful(self) -> bool:
        return self.longest > _WASTE * self.usual and self.padded_bytes > _HARMLESS_BYTES


def output_paths(path: Path, options: ResultOptions, ids_suffix: str = ".npy") -> dict[Path, str]:
    """Each file, and what it holds."""
    ids = {path.with_suffix(f".ids{ids_suffix}"): "ids"} if options.format == ".npy" else {}
    return {path: PREDICTIONS, **ids}


def refuse_inputs(outputs: Iterable[Path], inputs: Sequence[str]) -> None:
    """Earlier embeddings are dgcn's own output, but may be this command's features."""
    sources = [Path(os.path.realpath(os.path.expanduser(text))) for text in inputs]
    for path, source in itertools.product(outputs, sources):
        for place in (source, *source.parents):
            with suppress(OSError):
                if path.samefile(place):
                    verb = "is" if place == source else "holds"
                    raise UsageError(f"{path} {verb} an input of this command; choose another --out")


def refuse_padded_names(columns: Columns, rows: int, options: ResultOptions) -> None:
    if options.format == ".npy" and len(columns.lengths):
        names = Lengths(rows, statistics.median_low(columns.lengths.tolist()), int(columns.lengths.max()))
        if names.is_wasteful:
            raise UsageError(
                f"an .npy file would pad every class name to the longest, of {names.longest:,} characters, which takes "
                f"{readable_bytes(names.padded_bytes)}; write .parquet or .csv"
            )


class Writer:
    """Leaving `stack` without an error puts the files in place. `total` counts the rows of all pieces."""

    def __init__(
        self, stack: ExitStack, path: Path, options: ResultOptions, columns: Columns, total: int, ids: Lengths
    ) -> None:
        self._stack, self._options, self._columns, self._total, self._ids = stack, options, columns, total, ids
        self.paths = output_paths(path, options, ".parquet" if ids.is_wasteful else ".npy")
        refuse_to_replace(self.paths, options.overwrite)
        if options.format == ".npy":
            stack.enter_context(_removing_other_ids(path, ids.is_wasteful))
        self._files = stack.enter_context(writing(self.paths, options.overwrite))
        self._append: Callable[[Any], object] | None = None
        self._examples: dict[str, str] = {}

    def write(self, rows: Rows) -> None:
        try:
            (self._write_arrays if self._options.format == ".npy" else self._write_table)(rows)
            for file in self._files:
                file.flush()
        except OSError:
            with self._stack:  # discarding the files gives the error the file's name
                raise

    def _write_table(self, rows: Rows) -> None:
        table = self._columns.table(rows, lists=self._options.format == ".parquet")
        if self._append is None:
            self._append = self._start_parquet(table) if self._options.format == ".parquet" else self._start_csv(table)
        self._append(table)

    def _write_arrays(self, rows: Rows) -> None:
        longest = max(1, self._columns.lengths.max(initial=0), 0 if self._ids.is_wasteful else self._ids.longest)
        step = max(1, _PADDED_BYTES_AT_ONCE // (4 * longest))
        for start in range(0, len(rows.ids), step):
            _append_array(self._files[0], self._columns.array(rows, slice(start, start + step)), self._total)
            if not self._ids.is_wasteful:
                ids = rows.ids[start : start + step].to_numpy(zero_copy_only=False)
                ids = ids.astype(f"<U{max(1, self._ids.longest)}") if ids.dtype == object else ids
                _append_array(self._files[1], ids, self._total)
        if self._ids.is_wasteful:
            table = pa.table({"id": rows.ids})
            self._append = self._append or self._start_parquet(table)
            self._append(table)
            self._examples["long"] = f"{self._ids.longest:,}"

    def notes(self) -> list[str]:
        remarks = {
            "formula": "text that a spreadsheet would run as a formula, such as {!r}, has an apostrophe before it; "
            "--csv-text exact leaves it alone",
            "convertible": "a spreadsheet would read {!r} as a number or a date; --csv-text spreadsheet keeps it text",
        }
        remarks["long"] = "the ids are in Parquet, since .npy would pad every one to the longest, of {} characters"
        return [remarks[kind].format(example[:60]) for kind, example in self._examples.items()]

    def _start_parquet(self, first: pa.Table) -> Callable[[pa.Table], object]:
        return self._stack.enter_context(pyarrow.parquet.ParquetWriter(self._files[-1], first.schema)).write_table

    def _start_csv(self, first: pa.Table) -> Callable[[pa.Table], object]:
        text = self._options.csv_text
        file: Any = self._files[0]
        if self._options.format == ".csv.gz":
            file = self._stack.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0))
        file.write(csv_header(first.column_names, text))
        watched = {
            "safe": {"formula": first_formula, "convertible": first_convertible},
            "spreadsheet": {"formula": first_formula},
        }.get(text, {})

        def append(table: pa.Table) -> None:
            for kind, find in watched.items():
                if kind not in self._examples and (example := next(filter(None, map(find, table.columns)), None)):
                    self._examples[kind] = example
            file.write(csv_rows(table, text))

        return append


@contextmanager
def _removing_other_ids(path: Path, in_parquet: bool) -> Iterator[None]:
    """Ids that an earlier command wrote in the other format would not fit the new rows."""
    yield
    other = path.with_suffix(".ids.npy" if in_parquet else ".ids.parquet")
    if other.is_file() and (in_parquet or doubt_about(other, "ids") is None):  # .ids.npy was checked before the work
        other.unlink()


def _append_array(file: BinaryIO, array: np.ndarray, total: int) -> None:
    if file.tell() == 0:
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": (total, *array.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(array.tobytes())
