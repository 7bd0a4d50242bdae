"""Prediction files, written piece by piece on rank 0. A file appears whole or not at all."""

from __future__ import annotations

import gzip
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dgcn._util.outputs import refuse_to_replace, writing
from dgcn._util.spreadsheet import csv_header, csv_rows, first_convertible, first_formula
from dgcn.errors import UsageError
from dgcn.predict.columns import Columns
from dgcn.predict.options import ResultOptions
from dgcn.predict.stream import Rows


def output_paths(options: ResultOptions) -> dict[Path, str]:
    """Each file, and what it holds."""
    ids = {options.path.with_suffix(".ids.npy"): "ids"} if options.format == ".npy" else {}
    return {options.path: "predictions", **ids}


def refuse_to_destroy(options: ResultOptions, inputs: Sequence[str]) -> None:
    """Earlier embeddings are dgcn's own output, but may be this command's features."""
    outputs = output_paths(options)
    for path, source in itertools.product(outputs, inputs):
        with suppress(OSError):
            if path.samefile(Path(source).expanduser()):
                raise UsageError(f"{path} is an input of this command; choose another --out")
    refuse_to_replace(outputs, options.overwrite)


class Writer:
    """Leaving `stack` without an error puts the files in place."""

    def __init__(self, stack: ExitStack, options: ResultOptions) -> None:
        self._stack, self._options = stack, options
        self._files = stack.enter_context(writing(output_paths(options), options.overwrite))
        self._append: Callable[[Any], object] | None = None
        self._examples: dict[str, str] = {}

    def write(self, rows: Rows, columns: Columns, total: int, id_length: int) -> None:
        """`total` counts the rows of all pieces, and `id_length` is that of the longest id that is text."""
        try:
            self._write(rows, columns, total, id_length)
            for file in self._files:
                file.flush()
        except OSError:
            with self._stack:  # discarding the files gives the error the file's name
                raise

    def _write(self, rows: Rows, columns: Columns, total: int, id_length: int) -> None:
        if self._options.format == ".npy":
            ids = rows.ids.to_numpy(zero_copy_only=False)
            arrays = columns.array(rows), ids.astype(f"<U{max(1, id_length)}") if ids.dtype == object else ids
            for file, array in zip(self._files, arrays, strict=True):
                _append_array(file, array, total)
            return
        table = columns.table(rows, lists=self._options.format == ".parquet")
        if self._append is None:
            self._append = self._start_parquet(table) if self._options.format == ".parquet" else self._start_csv(table)
        self._append(table)

    def notes(self) -> list[str]:
        remarks = {
            "formula": "text that a spreadsheet would run as a formula, such as {!r}, has an apostrophe before it; "
            "--csv-text exact leaves it alone",
            "convertible": "a spreadsheet would read {!r} as a number or a date; --csv-text spreadsheet keeps it text",
        }
        return [remarks[kind].format(example[:60]) for kind, example in self._examples.items()]

    def _start_parquet(self, first: pa.Table) -> Callable[[pa.Table], object]:
        return self._stack.enter_context(pyarrow.parquet.ParquetWriter(self._files[0], first.schema)).write_table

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


def _append_array(file: BinaryIO, array: np.ndarray, total: int) -> None:
    if file.tell() == 0:
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": (total, *array.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(array.tobytes())
