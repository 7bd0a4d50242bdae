"""When a fused product may stand in for the call of a module."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from dgcn.graph import GraphView


def is_plain(module: nn.Module, name: str = "Linear") -> bool:
    """Whether calling the module would run the `forward` of torch's, PyG's or our class `name`, and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or nn.modules.module._has_any_global_hook() or "forward" in vars(module):
        return False
    return type(module).__name__ == name and type(module).__module__.startswith(("torch", "dgcn."))


def apply_linear(lin: Any, x: Tensor, view: GraphView) -> Tensor:
    return view.linear(x, lin.weight, lin.bias) if is_plain(lin) else lin(x.float()).to(x.dtype)


def reset_children(module: nn.Module) -> None:
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
