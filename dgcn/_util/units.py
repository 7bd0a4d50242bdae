"""Quantities and names as people read and write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

BYTE_KINDS = ("adjacency", "activations", "gradients")


def readable_bytes(size: float) -> str:
    """Traffic, in decimal units."""
    return _scaled(size, 1000, ("B", "kB", "MB", "GB", "TB", "PB"))


def readable_memory(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def parse_size(text: str) -> int | None:
    """The bytes in 512M, 1.5 GiB and the like."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text.strip(), re.IGNORECASE)
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else None


def readable_seconds(seconds: float) -> str:
    return f"{_rounded(seconds * 1000)} ms" if seconds < 0.9995 else f"{_rounded(seconds)} s"


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed[:8]))}{more}"


def first_few(items: Sequence[str], most: int, spell: Callable[[str], str] = str) -> str:
    return ", ".join(map(spell, items[:most])) + ", …" * (len(items) > most)


def printable(text: str) -> str:
    """Users' names may hold control characters."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _scaled(size: float, base: int, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if size < 999.5 * base**power), len(units) - 1)
    return f"{_rounded(size / base**power)} {units[power]}"


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
