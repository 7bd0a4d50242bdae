"""Checkpoint files: one safetensors file each, with a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from dgcn.errors import DataError
from dgcn.runs.record import require_known_format
from dgcn.runs.tensor_file import LazyTensors, TensorFile, file_parts

FORMAT_VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    progress: dict[str, Any]
    """The epoch, the other counters, and the identity of the run that wrote it."""
    sections: dict[str, LazyTensors]
    """model, best, updater, and rank0, rank1, …; a section without tensors may be absent."""

    @property
    def epoch(self) -> int:
        return self.progress["epoch"]


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())


def flatten(sections: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{section}/{name}": tensor for section, tensors in sections.items() for name, tensor in tensors.items()}


def unflatten(tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    sections: dict[str, dict[str, T]] = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return sections


def checkpoint_name(epoch: int) -> str:
    return f"epoch-{epoch:09d}.safetensors"


def epoch_of(path: str | Path) -> int | None:
    """None for a file that is not named as a checkpoint."""
    match = re.fullmatch(r"epoch-([0-9]{9})\.safetensors", os.path.basename(path))
    return int(match[1]) if match else None


def checkpoint_file(checkpoint: Checkpoint) -> Iterator[bytes]:
    tensors, progress = flatten(checkpoint.sections), json.dumps(checkpoint.progress)
    digest = _digest(tensors, progress, FORMAT_VERSION)
    return file_parts(tensors, {"format_version": str(FORMAT_VERSION), "progress": progress, "sha256": digest})


def read_newest(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that is whole. Nothing is changed, so another job may be writing to the folder."""
    reasons: list[DataError] = []
    paths = (path for path in folder.glob("*") if epoch_of(path) is not None and not path.is_dir())
    for path in sorted(paths, reverse=True):
        try:
            checkpoint = _read(path)
        except DataError as error:
            reasons.append(error)
            continue
        for reason in reasons:
            warn(f"{reason}; using {path.name} instead")
        return checkpoint
    if reasons:
        raise DataError(f"{reasons[0]}, and there is no whole one before it; --overwrite starts the run again")
    return None


def _read(path: Path) -> Checkpoint:
    try:
        file = TensorFile(path)
        version, progress = int(file.metadata["format_version"]), file.metadata.get("progress", "")
    except FileNotFoundError:
        raise DataError(f"checkpoint {path} has gone") from None
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DataError(f"checkpoint {path} is damaged (its header cannot be read)") from None
    try:
        tensors, digest = file.tensors(), file.metadata.get("sha256")
        known = range(1, FORMAT_VERSION + 1)
        written_as = next((each for each in known if _digest(tensors, progress, each) == digest), None)
        fault = "its checksum does not match" if written_as is None else f"its format_version reads {version}"
    except ValueError as error:
        written_as, fault = None, str(error)
    if written_as is None:  # a file with a known format's checksum is not a newer one, whatever its number says
        require_known_format(path, version, FORMAT_VERSION)
    if written_as != version:
        raise DataError(f"checkpoint {path} is damaged ({fault})")
    return Checkpoint(json.loads(progress), unflatten(tensors))


def _digest(tensors: LazyTensors, progress: str, version: int) -> str:
    """Formats after the first add their number, which is what tells a newer file from a damaged number."""
    digest = hashlib.sha256((str(progress) if version == 1 else f"{version} {progress}").encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for part in tensor.octets():
            digest.update(part)
    return digest.hexdigest()
