"""A finished run's trained weights."""

from __future__ import annotations

from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from dgcn.errors import DataError
from dgcn.train.checkpoints import Tensors
from dgcn.train.run_folder import MODEL, RECORD


def read_weights(run: Path, model: nn.Module) -> Tensors:
    """The weights in a run folder or a safetensors file, checked against the model that is to take them."""
    path = run / MODEL if run.is_dir() else run
    if not path.exists():
        unfinished = "; the run has not finished, so complete it with --resume" if (run / RECORD).exists() else ""
        raise DataError(f"there are no trained weights at {path}{unfinished}")
    try:
        weights = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise DataError(f"{path} is damaged: {error}") from None
    expected = model.state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        theirs, ours = (list(tensors[name].shape) if name in tensors else "absent" for tensors in (weights, expected))
        if theirs != ours:
            raise DataError(f"{path} is for another model: {name} is {theirs} there and {ours} here")
        if not weights[name].isfinite().all():
            raise DataError(f"{path} is damaged: {name} is not finite")
    return weights
