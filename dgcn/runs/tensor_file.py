"""safetensors files, written and read in chunks, since a sharded table may not fit on one rank.

The library writes only from whole tensors, and reads parts only of a mapped file, which crashes on a failing disk.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from dgcn.comm import bytes_of
from dgcn.errors import DataError

CHUNK_BYTES = 2**24
_LONGEST_HEADER = 10**8

# In the order in which the library lays tensors out, so that both write the same bytes.
# fmt: off
_DTYPES = {
    "U64": torch.uint64, "I64": torch.int64, "F64": torch.float64, "C64": torch.complex64, "F32": torch.float32,
    "U32": torch.uint32, "I32": torch.int32, "BF16": torch.bfloat16, "F16": torch.float16, "U16": torch.uint16,
    "I16": torch.int16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool,
}
# fmt: on

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file, on several ranks or in memory. `read(start, stop)` gives rows; a scalar has one."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> LazyTensor:
        return cls(tensor.shape, tensor.dtype, lambda start, stop: torch.atleast_1d(tensor.detach())[start:stop])

    @classmethod
    def in_file(cls, file: IO[bytes], offset: int, shape: torch.Size, dtype: torch.dtype) -> LazyTensor:
        return cls(shape, dtype, partial(_read_rows, file, offset, shape, dtype))

    def chunks(self) -> Iterator[Tensor]:
        return (self.read(*span) for span in row_spans(self.shape, self.dtype))

    def octets(self) -> Iterator[bytes]:
        return (bytes_of(chunk.cpu().contiguous()).numpy().tobytes() for chunk in self.chunks())

    def load(self) -> Tensor:
        return self.read(0, self.shape[:1].numel()).view(self.shape)


LazyTensors = dict[str, LazyTensor]


def row_spans(shape: torch.Size, dtype: torch.dtype) -> list[tuple[int, int]]:
    """Where each chunk starts and stops."""
    if not shape.numel():
        return []
    rows, step = shape[:1].numel(), max(1, CHUNK_BYTES // (shape[1:].numel() * dtype.itemsize))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def file_parts(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> Iterator[bytes]:
    """The bytes of a file that holds the tensors."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    codes, end = {dtype: code for code, dtype in _DTYPES.items()}, 0
    ordered = sorted(tensors.items(), key=lambda item: (list(codes).index(item[1].dtype), item[0]))
    for name, tensor in ordered:
        start, end = end, end + tensor.shape.numel() * tensor.dtype.itemsize
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield from tensor.octets()


class TensorFile:
    """Stays open for as long as its tensors are in use, so it may be removed meanwhile. Damage is a `DataError`.

    Args:
        source: a path, or an open file in which it takes up `span`.
    """

    def __init__(self, source: Path | IO[bytes], span: range | None = None) -> None:
        self._file = _File(source) if isinstance(source, Path) else source
        self._span = span or range(self._file.seek(0, os.SEEK_END))
        self._file.seek(self._span.start)
        length = int.from_bytes(self._file.read(8), "little")
        try:
            self._entries = dict(json.loads(self._file.read(min(length, _LONGEST_HEADER))))
            self.metadata: dict[str, str] = dict(self._entries.pop("__metadata__", None) or {})
        except (TypeError, ValueError, RecursionError):
            raise DataError("its header cannot be read") from None
        self._start = self._span.start + 8 + length

    def tensors(self) -> LazyTensors:
        found, end = {}, 0
        try:
            for name, entry in sorted(self._entries.items(), key=lambda item: item[1]["data_offsets"]):
                like = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
                if entry["data_offsets"] != [end, end + like.nbytes]:
                    raise ValueError(f"{name} is out of place")
                found[name] = LazyTensor.in_file(self._file, self._start + end, like.shape, like.dtype)
                end += like.nbytes
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DataError(f"its list of tensors cannot be read: {error!r}") from None
        if self._start + end != self._span.stop:
            raise DataError("it is not as long as its header says")
        return found


class _File(io.BufferedReader):
    """Closes without a warning when the last of its tensors goes."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def __del__(self) -> None:
        with suppress(ValueError):  # It could not be opened.
            self.close()


def _read_rows(file: Any, offset: int, shape: torch.Size, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    rows = torch.empty(stop - start, *shape[1:], dtype=dtype)
    file.seek(offset + start * shape[1:].numel() * dtype.itemsize)
    if file.readinto(bytes_of(rows).numpy().data) != rows.nbytes:
        raise DataError(f"{file.name} was cut short while it was being read")
    return rows
