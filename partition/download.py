"""Finding a named dataset's files, and downloading them once if they are missing."""

from __future__ import annotations

import difflib
import http.client
import os
import shutil
import urllib.request
import zipfile
import zlib
from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.cache_folder import cache_folder, locked, private_folder
from dgcn.partition.catalogue import DATASETS, Dataset, Download, find_dataset
from dgcn.partition.progress import Progress
from dgcn.partition.request import GraphRequest

LOCK_NAME = ".dgcn-lock"

_TIMEOUT_SECONDS = 30


def fetch(request: GraphRequest, *, show_progress: bool = False) -> Path | None:
    """Download whatever is missing of a named dataset, without writing a store.

    The files go under the request's `root`, or into the cache if that is read-only. With `DGCN_MIRROR=URL` set, each
    comes from `URL/NAME/FILE`.

    Args:
        request: its `graph` names the dataset.
        show_progress: report downloading on standard error.

    Returns:
        The dataset's folder. None if the request names a path, or a graph that needs no files.
    """
    dataset = find_dataset(request.graph or "")
    if dataset is None:
        _refuse_misspelt_name(request.graph)
    if dataset is None or not dataset.files:
        return None
    root, fallback = Path(request.root).expanduser(), cache_folder() / "downloads" / dataset.name
    folder = root / dataset.name
    for candidate in (*(root / name for name in dataset.folders), fallback):
        if _is_complete(dataset, candidate):
            return candidate
    if not dataset.downloads:
        raise DataError(
            f"{dataset.name} cannot be downloaded; put its saved edge tensor at {folder / dataset.files[0]}"
        )
    target = folder if _is_writable(folder) else private_folder("downloads") / dataset.name
    progress = Progress(show_progress)
    with locked(target / LOCK_NAME, progress):
        for download in dataset.downloads:
            if not _is_complete(dataset, target) and (download.unpack or not os.path.lexists(target / download.target)):
                url = _address(dataset, download)
                try:
                    _download(url, download, target, progress)
                except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
                    raise DataError(
                        f"{_instructions(dataset, folder, url)} ({getattr(error, 'reason', error)})"
                    ) from None
    if not _is_complete(dataset, target):
        raise DataError(
            f"{_instructions(dataset, folder, _address(dataset, dataset.downloads[0]))} (files are missing)"
        )
    return target


def edge_tensors(dataset: Dataset, folder: Path) -> list[Path]:
    """Where the one file of a graph that is only edges may be."""
    names = (dataset.files[0], f"processed/{dataset.name}_graph.pt", f"{dataset.name}_graph.pt")
    return [folder / name for name in (*names, f"processed/{folder.name.lower()}.pt")]


def _is_complete(dataset: Dataset, folder: Path) -> bool:
    if dataset.random_data:
        return any(map(Path.is_file, edge_tensors(dataset, folder)))
    flat = not (folder / "raw").is_dir() and "split" not in dataset.files
    return all((folder / (name.removeprefix("raw/") if flat else name)).exists() for name in dataset.files)


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    # The mode bits count too, since root may write anywhere.
    return os.access(existing, os.W_OK) and bool(existing.stat().st_mode & 0o222)


def _refuse_misspelt_name(text: str | None) -> None:
    if text and text.replace("-", "_").isidentifier() and not os.path.lexists(text):
        names = [dataset.name for dataset in DATASETS]
        near = difflib.get_close_matches(text, names, 1)
        hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(names)}"
        raise DataError(f"{text} is neither a file nor a named graph; {hint}")


def _address(dataset: Dataset, download: Download) -> str:
    if mirror := os.environ.get("DGCN_MIRROR"):
        return f"{mirror.rstrip('/')}/{dataset.name}/{Path(download.url if download.unpack else download.target).name}"
    return download.url


def _instructions(dataset: Dataset, folder: Path, url: str) -> str:
    missing = [name for name in dataset.files if not (folder / name).exists()]
    raw = ", ".join(Path(name).name for name in missing if name != "split")
    places = [f"{raw} in {folder / 'raw'}"] * bool(raw) + [f"the folder split in {folder}"] * ("split" in missing)
    return f"{dataset.name} is missing: put {' and '.join(places)}, or choose another --root; cannot download {url}"


def _download(url: str, download: Download, folder: Path, progress: Progress) -> None:
    staging = folder / ".download.partial"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        _save(url, staging / "file", progress)
        if download.unpack:
            _unpack(staging / "file", staging / "unpacked", folder / download.target)
        else:
            (folder / download.target).parent.mkdir(exist_ok=True)
            _add(staging / "file", folder / download.target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _save(url: str, path: Path, progress: Progress) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, open(path, "wb") as file:
        progress.say(f"downloading {url}")
        if response.headers.get_content_type() == "text/html":
            raise ValueError("the server sent a web page")
        size = int(response.headers.get("Content-Length", 0))
        if size > shutil.disk_usage(path.parent).free:
            raise ValueError(f"its {size:,} bytes do not fit on the disk")
        with progress.bar("downloading", size or None, "B") as advance:
            while block := response.read(1 << 20):
                advance(file.write(block))
        if file.tell() < size:
            raise ValueError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _unpack(archive: Path, staging: Path, target: Path) -> None:
    """Files and folders appear whole, so that a process without the lock never takes a part for the dataset."""
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(staging)
    top = list(staging.iterdir())
    target.mkdir(exist_ok=True)
    for item in top[0].iterdir() if len(top) == 1 and top[0].is_dir() else top:
        if item.is_dir() and (target / item.name).is_dir():
            for child in item.iterdir():
                _add(child, target / item.name / child.name)
        else:
            _add(item, target / item.name)


def _add(new: Path, place: Path) -> None:
    """What is there already may be the user's own version, or a link to it."""
    if not os.path.lexists(place):
        new.rename(place)
