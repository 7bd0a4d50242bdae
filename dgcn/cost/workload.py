"""What the cost model is told: the sizes of the graph, and what training does on it. Free of torch and NumPy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dgcn._util.choices import EXACT_BITS
from dgcn.errors import UsageError

USUAL_SKEW = 1.2
"""The standard deviation of log(degree), for a graph that is known only by its sizes."""


@dataclass(frozen=True)
class Sizes:
    vertices: int
    entries: int
    """Of the adjacency: an undirected edge is two."""
    features: int
    classes: int
    """0 for links."""
    train_share: float = 1.0
    validation_share: float = 0.0
    symmetric: bool = True
    weighted: bool = False
    bipartite: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.train_share <= 1 or not 0 <= self.validation_share <= 1:
            raise UsageError(
                f"shares of the vertices lie in [0, 1], not {self.train_share} and {self.validation_share}"
            )


@dataclass(frozen=True)
class Operation:
    """One event in a pass through a model.

    | `kind` | Event | `width` |
    |---|---|---|
    | sparse | A product with the adjacency, or with its transpose | Columns of the operand |
    | neighbours | Attention or a maximum over the block's entries, which moves nothing | Columns of the values |
    | sources, destinations | Rows for those ends of the edges move, or are later freed | Columns; negative when freed |
    | dense | A product with a weight matrix | Elements of that matrix |
    | all-reduce | A sum over all ranks, such as batch statistics | Bytes |
    | matrix | A matrix with a row for each vertex is made, or freed | Columns; negative when freed |
    | selection | The same, for a copy of the rows that pruning keeps | Columns; negative when freed |
    """

    kind: Literal["sparse", "neighbours", "sources", "destinations", "dense", "all-reduce", "matrix", "selection"]
    reach: int | None
    """The rows are the vertices within this many hops of those that the loss or score reads; None is all."""
    width: int
    transposed: bool = False
    exact: bool = False
    """Whether the rows move as float32, whatever the flags say."""


@dataclass(frozen=True)
class Trace:
    """What a model does, in order, on any graph."""

    parameters: int
    keep_features: bool
    setup: list[Operation]
    """What only the first step does: the features and their constant products, which are never freed."""
    step: list[Operation]
    """One forward and one backward pass."""
    evaluation: list[Operation]
    """A pruned pass for validation, and one over the whole graph for the final scores."""
    embedding_width: int = 0
    pair_width: int = 0
    """For links: of the vectors that pairs are scored by."""
    decoder_width: int = 0
    """Of a perceptron decoder's hidden layer."""
    rehearsal: list[Operation] | None = field(default=None, compare=False)
    """The step that makes the plans, if it is not a real one."""


def products(operations: list[Operation]) -> list[Operation]:
    return [operation for operation in operations if operation.kind in ("sparse", "neighbours")]


@dataclass(frozen=True)
class Workload:
    """A traced model, and the flags of `dgcn train` that say how it is run."""

    trace: Trace
    split: int = 0
    dtype: str = "float32"
    activation_bits: int = EXACT_BITS
    overlap: bool = True
    edge_dropout: float = 0.0
    attention_dropout: float = 0.0
    eval_every: int = 1
    loss: str = "bce"
    negatives: int = 1
    batch_size: int = 0
    device: str = "cpu"
    """Anything but "cuda" counts as the CPU, with the native kernel."""
    kernel: str = "auto"

    @property
    def value_bytes(self) -> int:
        return 2 if self.dtype == "bf16" else 4
