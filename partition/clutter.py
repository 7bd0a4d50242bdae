"""Which entries of a folder of parts are certainly no data, and which cannot be told."""

from __future__ import annotations

import re
from pathlib import Path

_CLUTTER = re.compile(
    r"""
    _SUCCESS | _(common_)?metadata | _(started|committed)_\w+ | .*\.crc           # Hadoop, Spark and Parquet
    | \._.* | __MACOSX | Thumbs\.db | desktop\.ini | lost\+found                  # operating systems
    | \.(DS_Store|directory|Trash.*|snapshots?|fseventsd|Spotlight-V100|nfs[0-9a-f]+)
    | \..*\.(sw[a-p]|un~) | \.\#.* | \#.*\# | \.~lock\..* | ~\$.*                 # editors
    | \.(git(ignore|attributes|modules)?|hg|svn|dvc|cache|idea|vscode)            # other tools
    | \.ipynb_checkpoints | __pycache__
    | \..*\.partial                                                               # a store that is being written
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIKE_A_PART = re.compile(r"\d|\.(csv|tsv|txt|dat|edges|parquet|jsonl?|np[yz]|pth?|gz|bz2|xz|zst)\b", re.IGNORECASE)
_LEFT_OVER = re.compile(r".*(~|\.(bak|orig|tmp|partial|crdownload|_COPYING_))", re.IGNORECASE)
_SAMPLE_BYTES = 1 << 12
_NOTICE = re.compile(r"(readme|licen[cs]e)((?P<markup>([-_.]\w+)?\.(md|rst|html|pdf))|\.txt)?", re.IGNORECASE)


def is_clutter(entry: Path) -> bool:
    """A tool's own file or folder, a README or licence, hidden settings, or a backup of a file that is there."""
    name, notice = entry.name, _NOTICE.fullmatch(entry.name)
    if _CLUTTER.fullmatch(name) or (name.endswith("~") and (entry.parent / name.rstrip("~")).is_file()):
        return True
    if notice and notice["markup"]:
        return not entry.is_dir()
    is_settings = name.startswith(".") and not _LIKE_A_PART.search(name)
    return bool(notice or is_settings) and entry.is_file() and _is_prose(entry)


def is_doubtful(entry: Path, pattern: str) -> bool:
    """Whether what is no clutter may still be no part, unless the pattern asks for just such names.

    Beside a folder such as _temporary or _delta_log, not even all of the other files may count.
    """
    name = entry.name
    if name.startswith(".") or (name.startswith("_") and "=" not in name and entry.is_dir()):
        return pattern[0] != name[0]
    if _NOTICE.fullmatch(name):
        return not entry.is_dir()
    return bool(_LEFT_OVER.fullmatch(name) and not _LEFT_OVER.fullmatch(pattern))


def _is_prose(file: Path) -> bool:
    """Text, but neither rows of numbers nor lines that all have the same number of cells."""
    with open(file, "rb") as opened:
        start = opened.read(_SAMPLE_BYTES)
    lines = [line.strip() for line in start.splitlines()[: -1 if len(start) == _SAMPLE_BYTES else None]]
    rows = [line for line in lines if line and line[:1] not in b"#%"]
    if b"\0" in start or (rows and re.fullmatch(rb"[-+.\deE]+([,;|\s]+[-+.\deE]+)+", rows[-1])):
        return False
    # A lone sentence has cells too, if spaces may part them.
    gaps = [rb",(?! )", rb";(?! )", rb"\t", rb"\|", *[rb",", rb" +"] * (len(rows) > 1)]
    widths = [{len(re.split(gap, row)) for row in rows} for gap in gaps]
    return not any(len(counts) == 1 and counts != {1} for counts in widths)
