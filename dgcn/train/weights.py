"""A run's trained weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

import safetensors
from torch import nn

from dgcn.comm import Communicator, together
from dgcn.errors import DataError
from dgcn.train.checkpoints import Tensors, decode, encode, read_newest
from dgcn.train.record import CHECKPOINTS, MODEL, SUMMARY, read_versioned
from dgcn.train.transfer import broadcast_bytes


def weights_file(model: nn.Module) -> bytes:
    return encode(model.state_dict(), {"format": "pt"})


def load_weights(world: Communicator, model: nn.Module, source: Path, warn: Callable[[str], None]) -> None:
    """Collective: give every rank's model the weights in rank 0's `source`, a run folder or a safetensors file."""
    content = b""
    with together(world):
        if world.rank == 0:
            weights = _read_run(source, warn) if source.is_dir() else _read_file(source)[0]
            _require_fit(weights, model.state_dict(), source)
            content = encode(weights)
    model.load_state_dict(decode(broadcast_bytes(world, content)))


def _read_run(run: Path, warn: Callable[[str], None]) -> Tensors:
    if (run / MODEL).exists():
        weights, digest = _read_file(run / MODEL)
        if (run / SUMMARY).exists() and read_versioned(run / SUMMARY).get("model_sha256", digest) != digest:
            warn(f"{run / MODEL} is not the file that {SUMMARY} describes: it was replaced, or is damaged")
        return weights
    checkpoint = read_newest(run / CHECKPOINTS, warn)
    if checkpoint is None:
        raise DataError(f"{run} has no trained weights: it holds neither {MODEL} nor a checkpoint")
    warn(f"{run} has not finished, so these are its best weights up to epoch {checkpoint.epoch}")
    return checkpoint.sections.get("best", checkpoint.sections["model"])


def _read_file(path: Path) -> tuple[Tensors, str]:
    try:
        content = path.read_bytes()
        return decode(content), hashlib.sha256(content).hexdigest()
    except OSError as error:
        raise DataError(f"cannot read the weights in {path}: {error.strerror}") from None
    except (safetensors.SafetensorError, KeyError) as error:
        raise DataError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _require_fit(weights: Tensors, expected: Tensors, source: Path) -> None:
    for name in sorted(expected.keys() | weights.keys()):
        theirs, ours = (list(tensors[name].shape) if name in tensors else "absent" for tensors in (weights, expected))
        if theirs != ours:
            raise DataError(f"{source} is for another model: {name} is {theirs} there and {ours} here")
        if not weights[name].isfinite().all():
            raise DataError(f"{source} is damaged: {name} is not finite")
