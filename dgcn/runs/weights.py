"""A run's trained weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dgcn.comm import Communicator, together
from dgcn.comm.sharded import whole_shape
from dgcn.errors import DataError
from dgcn.runs.assembly import distributed
from dgcn.runs.checkpoints import read_newest
from dgcn.runs.record import CHECKPOINTS, MODEL, SUMMARY, RunRecord, read_versioned
from dgcn.runs.scaling import Scaling
from dgcn.runs.tensor_file import CHUNK_BYTES, LazyTensor, LazyTensors, TensorFile, file_parts

_SCALING = "scaling."
_SEEN = "dgcn_seen"


@dataclass(frozen=True)
class Weights:
    source: Path
    tensors: LazyTensors
    scaling: Scaling

    @classmethod
    def read(cls, source: Path, warn: Callable[[str], None]) -> Weights:
        """From a run folder or a safetensors file."""
        found = _read_run(source, warn) if source.is_dir() else _read_file(source)
        units = [name for name in found if name.startswith(_SCALING)]
        scaling = {name.removeprefix(_SCALING): found.pop(name).load().tolist() for name in units}
        return cls(source, found, RunRecord.read(source).scaling if source.is_dir() else scaling)

    @property
    def sha256(self) -> str:
        return _sha256(file_parts(self.tensors))


def weights_file(tensors: LazyTensors, scaling: Scaling, seen_checksum: str | None) -> Iterator[bytes]:
    """The scaling goes with the weights, so that a strict `load_state_dict` cannot take them without it."""
    units = {_SCALING + name: LazyTensor.of(torch.tensor(values)) for name, values in scaling.items()}
    return file_parts(tensors | units, {_SEEN: seen_checksum} if seen_checksum else None)


def seen_checksum_in(file: Path) -> str | None:
    """None for a file that another program or format 1 wrote."""
    return TensorFile(file).metadata.get(_SEEN)


def load_weights(world: Communicator, model: nn.Module, weights: Weights | None) -> None:
    """Collective: give every rank's model rank 0's weights."""
    with together(world):
        if weights is not None:
            require_fit(weights, model)
    model.load_state_dict(distributed(world, model, weights.tensors if weights else {}))


def model_sha256(run: Path) -> str:
    with (run / MODEL).open("rb") as file:
        return _sha256(iter(lambda: file.read(CHUNK_BYTES), b""))


def is_described(run: Path) -> bool:
    """Whether the model's file is the one that the summary speaks of."""
    digest = model_sha256(run)
    return not (run / SUMMARY).exists() or read_versioned(run / SUMMARY).get("model_sha256", digest) == digest


def _sha256(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _read_run(run: Path, warn: Callable[[str], None]) -> LazyTensors:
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


def _read_file(path: Path) -> LazyTensors:
    try:
        return TensorFile(path).tensors()
    except OSError as error:
        raise DataError(f"cannot read the weights in {path}: {error.strerror}") from None
    except DataError as error:
        raise DataError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def require_fit(weights: Weights, model: nn.Module) -> None:
    tensors, source = weights.tensors, weights.source
    found = {name: list(tensor.shape) for name, tensor in tensors.items()}
    expected = {name: list(whole_shape(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()}
    for name in sorted(expected | found):
        theirs, ours = found.get(name, "absent"), expected.get(name, "absent")
        if theirs != ours:
            raise DataError(f"{source} is for another model: {name} is {theirs} there and {ours} here")
        if not all(chunk.isfinite().all() for chunk in tensors[name].chunks()):
            raise DataError(f"{source} is damaged: {name} is not finite")
