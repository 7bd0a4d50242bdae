"""A run's trained weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import nn

from dgcn.comm import Communicator, together
from dgcn.comm.transfer import broadcast_bytes
from dgcn.errors import DataError
from dgcn.runs.checkpoints import Tensors, decode, encode, read_newest
from dgcn.runs.record import CHECKPOINTS, MODEL, SUMMARY, RunRecord, read_versioned
from dgcn.runs.scaling import Scaling

_SCALING = "scaling."
_SEEN = "dgcn_seen"


@dataclass(frozen=True)
class Weights:
    source: Path
    tensors: Tensors
    scaling: Scaling

    @classmethod
    def read(cls, source: Path, warn: Callable[[str], None]) -> Weights:
        """From a run folder or a safetensors file."""
        found = _read_run(source, warn) if source.is_dir() else _read_file(source)
        scaling = {
            name.removeprefix(_SCALING): found.pop(name).tolist() for name in list(found) if name.startswith(_SCALING)
        }
        return cls(source, found, RunRecord.read(source).scaling if source.is_dir() else scaling)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(encode(dict(sorted(self.tensors.items())))).hexdigest()


def weights_file(model: nn.Module, scaling: Scaling, seen_checksum: str | None) -> bytes:
    """The scaling goes with the weights, so that a strict `load_state_dict` cannot take them without it."""
    units = {_SCALING + name: torch.tensor(values) for name, values in scaling.items()}
    # One key only: safetensors writes several in no fixed order, and equal runs must have equal bytes.
    return encode({**model.state_dict(), **units}, {_SEEN: seen_checksum} if seen_checksum else None)


def seen_checksum_in(file: Path) -> str | None:
    """None for a file that another program or format 1 wrote."""
    with safetensors.safe_open(file, "pt") as opened:
        return (opened.metadata() or {}).get(_SEEN)


def load_weights(world: Communicator, model: nn.Module, weights: Weights | None) -> None:
    """Collective: give every rank's model rank 0's weights."""
    content = b""
    with together(world):
        if weights is not None:
            _require_fit(weights.tensors, model.state_dict(), weights.source)
            content = encode(weights.tensors)
    model.load_state_dict(decode(broadcast_bytes(world, content)))


def is_described(run: Path) -> bool:
    """Whether the model's file is the one that the summary speaks of."""
    digest = hashlib.sha256((run / MODEL).read_bytes()).hexdigest()
    return not (run / SUMMARY).exists() or read_versioned(run / SUMMARY).get("model_sha256", digest) == digest


def _read_run(run: Path, warn: Callable[[str], None]) -> Tensors:
    if (run / MODEL).exists():
        weights = _read_file(run / MODEL)
        if not is_described(run):
            raise DataError(
                f"{run / MODEL} is damaged or was replaced, since it is not the file that {SUMMARY} describes; "
                f"train with --resume --out {run} to write it again, or move {SUMMARY} away to use it as it is"
            )
        return weights
    checkpoint = read_newest(run / CHECKPOINTS, warn)
    if checkpoint is None:
        raise DataError(f"{run} has no trained weights: it holds neither {MODEL} nor a checkpoint")
    warn(f"{run} has not finished, so these are its best weights up to epoch {checkpoint.epoch}")
    return checkpoint.sections.get("best", checkpoint.sections["model"])


def _read_file(path: Path) -> Tensors:
    try:
        return decode(path.read_bytes())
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
