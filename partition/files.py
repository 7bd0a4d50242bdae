"""What kind of file this is, and its text as UTF-8 lines however it was compressed and encoded."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import charset_normalizer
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
_ENCODING_SAMPLE = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_MESS = 0.25
"""A table is less like prose than charset_normalizer's default of 0.2 allows for."""
_FOREIGN = {
    ".xlsx": "a spreadsheet",
    ".xls": "a spreadsheet",
    ".ods": "a spreadsheet",
    ".gexf": "GEXF",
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
    """npy, npz, torch, mat, parquet, graphml, mtx, metis, json or text: by content, or failing that by name."""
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
    opening = first_bytes(path).lstrip().lower()
    if opening.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")
    if suffix == ".graphml" or (opening.startswith(b"<") and b"<graphml" in opening):
        return "graphml"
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


def first_bytes(path: Path) -> bytes:
    """Enough to recognise ASCII in any encoding."""
    with reading(path), _decompressed(path) as (file, _):
        return file.read(1 << 12).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")


def estimate_lines(path: Path) -> int:
    with reading(path), _decompressed(path) as (file, raw):
        start = file.read(1 << 22)
        lines = max(start.count(b"\n"), start.count(b"\r")) + 1
        return lines if len(start) < 1 << 22 else lines * path.stat().st_size // raw.tell()


def text_blocks(
    path: Path,
    size: int,
    *,
    quotes: bool = False,
    encoding: str | None = None,
    infer: Callable[[Path], str] | None = None,
) -> Iterator[bytes]:
    """Whole lines in UTF-8, each ending in a line feed. With `quotes`, a block does not end inside a quoted cell.

    Without `encoding`, a file that is not ASCII is decoded as `infer`, or else `encoding_of`, says.
    """
    rest = b""
    with reading(path):
        for piece in utf8_pieces(path, size, encoding, infer or encoding_of):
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


def utf8_pieces(path: Path, size: int, encoding: str | None, infer: Callable[[Path], str]) -> Iterator[bytes]:
    with _decompressed(path) as (file, _):
        piece = file.read(size)
        while piece and not encoding and piece.isascii() and b"\0" not in piece:
            yield piece
            piece = file.read(size)
        if piece and not encoding:
            encoding = infer(path)
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        try:
            while piece:
                yield decoder.decode(piece).encode()
                piece = file.read(size)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise DataError(f"{path} is not all {encoding}, as in {near!r}; correct it, or say --encoding") from None
        except UnicodeError as error:
            raise DataError(f"{path} is not {encoding} ({error}); say another --encoding") from None


def encoding_of(path: Path, otherwise: str | None = None) -> str:
    """Judged by the first bytes that are not ASCII.

    UTF-8 is the default, and not put to charset_normalizer, which takes some lists of names in it for cp1252.
    """
    with _decompressed(path) as (file, _):
        while (sample := file.read(_ENCODING_SAMPLE)) and sample.isascii() and b"\0" not in sample:
            pass
        while sample[-1:] >= b"\x80" and (more := file.read(4)):  # Up to the end of a character.
            sample += more
    with suppress(UnicodeDecodeError):
        if "\0" not in sample.decode():
            return "utf-8"
    if match := charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=_MOST_MESS).best():
        return codecs.lookup(match.encoding).name
    if otherwise:
        return otherwise
    raise DataError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or cp1252; say its --encoding, such as gbk")


def _tidied(block: bytes, path: Path) -> bytes:
    if b"\0" in block:
        raise DataError(f"{path} holds zero bytes, so it is not text, is damaged, or needs another --encoding")
    if b"\r" in block:
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not block.isascii():
        block = block.replace(codecs.BOM_UTF8, b"")
    return block.replace(b"\x1a", b"")  # DOS's end-of-file mark.
