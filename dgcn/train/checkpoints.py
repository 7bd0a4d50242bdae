"""Checkpoint files: one safetensors file each, with a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dgcn.errors import DataError
from dgcn.files import write_atomically
from dgcn.train.record import require_known_format

FORMAT_VERSION = 1
_KEPT = 2

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    progress: dict[str, Any]
    """The epoch, the other counters, and the identity of the run that wrote it."""
    sections: dict[str, Tensors]
    """model, best, updater, and rank0, rank1, …; a section without tensors may be absent."""

    @property
    def epoch(self) -> int:
        return self.progress["epoch"]


def encode(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def decode(content: bytes) -> Tensors:
    return safetensors.torch.load(content)


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())


def flatten(sections: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    return {f"{section}/{name}": tensor for section, tensors in sections.items() for name, tensor in tensors.items()}


def unflatten(tensors: Tensors) -> dict[str, Tensors]:
    sections: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return sections


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Older checkpoints go only once this one is safely on disk."""
    tensors, progress = flatten(checkpoint.sections), json.dumps(checkpoint.progress)
    metadata = {"format_version": str(FORMAT_VERSION), "progress": progress, "sha256": _digest(tensors, progress)}
    folder.mkdir(exist_ok=True)
    path = folder / f"epoch-{checkpoint.epoch:09d}.safetensors"
    write_atomically(path, encode(tensors, metadata))
    for outdated in [other for other in _newest_first(folder) if other <= path][_KEPT:]:
        outdated.unlink()


def read_newest(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that is whole. Nothing is changed, so another job may be writing to the folder."""
    reasons: list[DataError] = []
    for path in _newest_first(folder):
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


def set_aside_after(folder: Path, epoch: int) -> None:
    """Checkpoints newer than the one that a run resumes from are damaged, and must not count among those kept."""
    for path in _newest_first(folder):
        if int(path.stem.removeprefix("epoch-")) > epoch:
            path.replace(path.with_suffix(".damaged"))


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"epoch-{'[0-9]' * 9}.safetensors"), reverse=True)


def _read(path: Path) -> Checkpoint:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise DataError(f"checkpoint {path} has gone") from None
    try:
        # safetensors gives the metadata only of a mapped file, and a mapping crashes on a failing disk.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        version, progress, digest = int(metadata["format_version"]), metadata.get("progress"), metadata.get("sha256")
    except (KeyError, TypeError, ValueError):
        raise DataError(f"checkpoint {path} is damaged (its header cannot be read)") from None
    require_known_format(path, version, FORMAT_VERSION)
    try:
        tensors = decode(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise DataError(f"checkpoint {path} is damaged ({error})") from None
    if _digest(tensors, progress or "") != digest:
        raise DataError(f"checkpoint {path} is damaged (its checksum does not match)")
    return Checkpoint(json.loads(progress), unflatten(tensors))


def _digest(tensors: Tensors, progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().data)
    return digest.hexdigest()
