"""What kind of file this is, and its text as UTF-8 lines however it was compressed and encoded."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from dgcn.errors import DataError, DgcnError

LONGEST_LINE = 1 << 28
_LONGEST_QUOTATION = 1 << 22
"""Past this, a lone quotation mark is taken for an inch sign."""

_DAMAGE = (OSError, EOFError, ValueError, OverflowError, NotImplementedError, tokenize.TokenError, pa.ArrowException)
_BAD_COMPRESSION = (zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_COMPRESSED: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOREIGN = {
    ".xlsx": "a spreadsheet",
    ".xls": "a spreadsheet",
    ".ods": "a spreadsheet",
    ".graphml": "XML",
    ".gml": "GML",
}


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a library's complaint about a file into one that names it."""
    try:
        yield
    except (DgcnError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    except (*_DAMAGE, *_BAD_COMPRESSION) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(f"{name} is truncated or damaged: {cause}") from None


def kind_of(path: Path) -> str:
    """npy, npz, torch, mat, parquet, mtx, metis, json or text: by content where that tells, and otherwise by name."""
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in (".gz", ".bz2", ".xz", ".zst")]
    suffix = suffixes[-1] if suffixes else ""
    if suffix in _FOREIGN:
        raise DataError(f"{path} is {_FOREIGN[suffix]}; save it as CSV or Parquet")
    with reading(path), open(path, "rb") as file:
        start = file.read(8)
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
            if any(name.endswith("data.pkl") for name in names):
                return "torch"
            if not any(name.endswith(".npy") for name in names):
                raise DataError(f"{path} is a zip archive; unpack it first")
            return "npz"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start in (b"MATLAB 5", b"MATLAB 7") or (suffix == ".mat" and b"\0\0" in start[:4]):  # Version 4 has no mark.
        return "mat"
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        if suffix in (".pt", ".pth"):
            return "torch"
        raise DataError(f"{path} is a pickle, which could run code; save it as .npy, .npz, CSV or Parquet")
    if suffix in (".npy", ".npz", ".pt", ".pth", ".parquet") and not start.startswith(b"version "):
        raise DataError(f"{path} is truncated or damaged: it does not start as a {suffix} file does")
    opening = next(text_blocks(path, 1 << 12), b"").lstrip().lower()
    if opening.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")
    if opening.startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise DataError(f"{path} is a web page or XML, not a table")
    if opening.startswith((b"%%matrixmarket", b"%matrixmarket")) or suffix == ".mtx":
        return "mtx"
    return {".graph": "metis", ".metis": "metis", ".json": "json", ".jsonl": "json"}.get(suffix, "text")


@contextmanager
def _decompressed(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    with ExitStack() as stack:
        raw = stack.enter_context(open(path, "rb"))
        start = raw.read(8)
        raw.seek(0)
        opener = next((opener for magic, opener in _COMPRESSED.items() if start.startswith(magic)), None)
        yield (raw if opener is None else stack.enter_context(opener(raw))), raw


def estimate_lines(path: Path) -> int:
    with reading(path), _decompressed(path) as (file, raw):
        start = file.read(1 << 22)
        lines = max(start.count(b"\n"), start.count(b"\r")) + 1
        return lines if len(start) < 1 << 22 else lines * path.stat().st_size // raw.tell()


def text_blocks(path: Path, size: int, *, quotes: bool = False) -> Iterator[bytes]:
    """Whole lines in UTF-8, each ending in a line feed. With `quotes`, a block does not end inside a quoted cell."""
    rest = b""
    with reading(path):
        for piece in _utf8_pieces(path, size):
            text = rest + piece
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            if quotes and len(rest) < _LONGEST_QUOTATION and text.count(b'"', 0, end) % 2:
                end = _last_unquoted_end(text, end)
            if end:
                yield _tidied(text[:end], path)
            if len(rest := text[end:]) > LONGEST_LINE:
                raise DataError(f"{path} has a line of more than {LONGEST_LINE:,} bytes")
        if rest:
            yield _tidied(rest + b"\n", path)


def _last_unquoted_end(text: bytes, end: int) -> int:
    inside = True
    while end and inside:
        start = text.rfind(b"\n", 0, max(text.rfind(b'"', 0, end), 0)) + 1
        inside ^= text.count(b'"', start, end) % 2 == 1
        end = start
    return end


def _utf8_pieces(path: Path, size: int) -> Iterator[bytes]:
    with _decompressed(path) as (file, _):
        piece = file.read(size)
        encoding = next((name for mark, name in _MARKS if piece.startswith(mark)), None)
        if encoding is None and b"\0" in piece[:2] and b"\0" in piece[2:4]:
            encoding = "utf-16-le" if piece[0] else "utf-16-be"
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        while piece:
            yield decoder.decode(piece).encode() if decoder else piece
            piece = file.read(size)
        if decoder:
            decoder.decode(b"", final=True)


def _tidied(block: bytes, path: Path) -> bytes:
    if b"\0" in block:
        raise DataError(f"{path} is not text, or is damaged: it holds zero bytes")
    if b"\r" in block:
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not block.isascii():
        block = block.replace(codecs.BOM_UTF8, b"")
        try:
            text = block.decode()
        except UnicodeDecodeError:
            text = block.decode("cp1252")  # What Excel on Windows saves as CSV.
        block = text.replace("\xa0", " ").replace("\u202f", " ").encode()
    return block.replace(b"\x1a", b"")  # DOS's end-of-file mark.
