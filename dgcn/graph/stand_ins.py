"""What stands where PyG code expects a tensor of edges, and explains itself when it is used as one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from dgcn.errors import UsageError


class _NoSuchAttribute(UsageError, AttributeError):
    pass


class NotATensor:
    """Explains itself where code that was written for `edge_index` looks inside."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self  # it is already on its rank's device

    def __getitem__(self, index: Any) -> NoReturn:
        raise _not_a_tensor("indexing")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name == "num_nodes":
                raise _NoSuchAttribute("for num_nodes, use len(graph.x) on this rank, or graph.num_vertices for all")
            if not name.startswith("_") and hasattr(Tensor, name):
                raise _NoSuchAttribute(*_not_a_tensor(name).args)
            raise AttributeError(f"a dgcn {type(self).__name__} has no attribute {name!r}")

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise _not_a_tensor(getattr(function, "__name__", "this operation"))


def _not_a_tensor(operation: str) -> UsageError:
    return UsageError(f"cannot distribute {operation} on the edges: no rank has them all, so only layers can take them")


class EdgeWeights(NotATensor):
    """Stands for the weights that the graph was built with."""
