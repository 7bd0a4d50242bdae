"""Seeded random graphs, held whole for the oracle and as a source for dgcn."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from torch_geometric.data import Data

from dgcn import layout
from dgcn.partition import from_arrays

GRIDS = ["1x1", "1x2", "2x1", "2x2", "2x3", "3x3"]


@dataclass(frozen=True)
class Case:
    """A recipe, small enough to send to every rank. A tenth of the vertices are isolated, and masks are scattered."""

    vertices: int = 61
    edges: int = 150
    features: int = 5
    classes: int = 3
    directed: bool = True
    weighted: bool = False
    train_share: float = 0.3
    order: str = "balanced"
    seed: int = 0

    def build(self):
        rng = np.random.default_rng(self.seed)
        connected = rng.permutation(self.vertices)[self.vertices // 10 :]
        ends = connected[rng.integers(len(connected), size=(2, self.edges))]
        ends = np.unique(ends if self.directed else np.sort(ends, 0), axis=1)
        weights = rng.uniform(0.1, 3, ends.shape[1]).astype(np.float32)
        if not self.directed:
            mirrored = ends[0] != ends[1]
            ends = np.concatenate([ends, ends[::-1, mirrored]], 1)
            weights = np.concatenate([weights, weights[mirrored]])
        rest = (1 - self.train_share) / 3
        splits = rng.choice(4, self.vertices, p=[rest, self.train_share, rest, rest]).astype(np.uint8)
        splits[-1] = 1
        labels = rng.integers(self.classes, size=self.vertices)
        labels[-1] = self.classes - 1
        return Whole(
            torch.from_numpy(ends),
            torch.from_numpy(weights) if self.weighted else None,
            torch.from_numpy(rng.normal(size=(self.vertices, self.features)).astype(np.float32)),
            torch.from_numpy(labels),
            torch.from_numpy(splits),
        )

    def source(self):
        whole = self.build()
        return from_arrays(
            self.vertices,
            *whole.edge_index.numpy(),
            weights=None if whole.edge_weight is None else whole.edge_weight.numpy(),
            features=whole.x.numpy(),
            labels=whole.y.numpy(),
            splits=whole.splits.numpy()[:, None],
            order=self.order,
        )


@dataclass(frozen=True)
class Whole:
    edge_index: torch.Tensor
    edge_weight: torch.Tensor | None
    x: torch.Tensor
    y: torch.Tensor
    splits: torch.Tensor

    def as_pyg(self):
        masks = {f"{name}_mask": self.splits == role for role, name in enumerate(("train", "val", "test"), 1)}
        return Data(self.x, self.edge_index, y=self.y, edge_weight=self.edge_weight, **masks)


@contextmanager
def cut_finely():
    """Makes a small graph travel as a large one does: in several panels, and in several passes over its width."""
    with (
        patch.multiple(layout, _BUFFER_BYTES=1, _ONE_PEER_WIDTH=0),
        patch.object(layout.Layout, "panels", lambda _, size: 1 + 2 * (size > 1)),
    ):
        yield


def assert_matches(actual, reference, what, tolerance=1e-5):
    """Equal to within `tolerance` of the largest reference value."""
    assert actual.shape == reference.shape, what
    if reference.numel():
        error = (actual - reference).abs().max().item()
        assert error <= tolerance * reference.abs().max().item(), f"{what}: off by {error}"


def assemble(parts, vertices):
    """Join each rank's (origins, rows) in the original order; rows that no rank has are NaN."""
    whole = torch.full((vertices, *parts[0][1].shape[1:]), torch.nan)
    for origins, rows in parts:
        whole[origins] = rows
    return whole
