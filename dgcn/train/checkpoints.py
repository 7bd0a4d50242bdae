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

from dgcn.errors import DataError, UsageError
from dgcn.train.files import write_atomically

FORMAT_VERSION = 1
_KEPT = 2

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    progress: dict[str, Any]
    """The epoch and the other counters."""
    sections: dict[str, Tensors]
    """model, best, updater, and rank0, rank1, …; a section without tensors may be absent."""


def encode(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, metadata)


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
    path = folder / f"epoch-{checkpoint.progress['epoch']:09d}.safetensors"
    write_atomically(path, encode(tensors, metadata))
    for outdated in [other for other in _newest_first(folder) if other <= path][_KEPT:]:
        outdated.unlink()


def read_newest(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that is whole. Damaged ones are set aside, unless all are."""
    damaged: list[tuple[Path, DataError]] = []
    for path in _newest_first(folder):
        try:
            checkpoint = _read(path)
        except DataError as error:
            damaged.append((path, error))
            continue
        for other, reason in damaged:
            warn(f"{reason}; resuming from {path.name} instead")
            other.replace(other.with_suffix(".damaged"))
        return checkpoint
    if damaged:
        raise DataError(f"{damaged[0][1]}, and there is no whole checkpoint before it")
    return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("epoch-*.safetensors"), reverse=True)


def _read(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata["format_version"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise DataError(f"checkpoint {path} is damaged ({error})") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this dgcn reads up to {FORMAT_VERSION}; upgrade dgcn")
    if _digest(tensors, metadata.get("progress", "")) != metadata.get("sha256"):
        raise DataError(f"checkpoint {path} is damaged (its checksum does not match)")
    return Checkpoint(json.loads(metadata["progress"]), unflatten(tensors))


def _digest(tensors: Tensors, progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().data)
    return digest.hexdigest()
