"""A model of the user's: how it is built from the flags, and how it is called. Both follow its parameters' names."""

from __future__ import annotations

import ast
import copy
import hashlib
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dgcn._util.flags import declared, spelled
from dgcn._util.named_code import NamedClass
from dgcn.config.model import ModelOptions
from dgcn.errors import UsageError

_SPELLINGS = {
    "features": ("in_channels", "in_features", "num_features", "num_node_features", "in_dim", "input_dim", "nfeat"),
    "outputs": ("out_channels", "out_features", "num_classes", "out_dim", "output_dim", "nclass"),
    "vertices": ("num_nodes",),
    "hidden": ("hidden_channels", "hidden_dim", "hidden_size", "hidden", "nhid"),
    "layers": ("num_layers", "layers"),
    "dropout": ("dropout",),
}
_MEANINGS = {spelling: meaning for meaning, spellings in _SPELLINGS.items() for spelling in spellings}
_FLAGS = ("hidden", "layers", "dropout")
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class UsersModel:
    """On the CPU or wherever the user put it, with weights that have their shapes."""

    module: nn.Module
    arguments: dict[str, Any] | None
    """Of its constructor; None if it came as an object."""
    inputs: tuple[str, ...]
    """What `forward` takes: "data"; or "x", and perhaps "edge_index" and "edge_weight"."""
    digests: dict[str, str]
    """Of its structure, and of the file that it was named by. They tell two models of one name apart."""

    @classmethod
    def of(cls, code: UsersClass | nn.Module, options: ModelOptions, facts: Mapping[str, Any], seed: int) -> UsersModel:
        """A class is built, and an object is copied."""
        with seeded(seed):
            if isinstance(code, UsersClass):
                arguments, digests = code.arguments(options, facts), dict(code.digests)
                module = code.build(arguments)
            else:
                module, arguments, digests = copy.deepcopy(code), None, {}
            inputs = _inputs_of(module)
            _give_shapes(module, inputs, facts["num_features"])
        for part in module.modules():  # With cached=True, PyG's layers would go on with the last graph that they saw.
            vars(part).update({name: None for name in vars(part) if name.startswith("_cached_")})
        if odd := [name for name, value in module.state_dict().items() if not isinstance(value, Tensor)]:
            raise UsageError(f"a run stores only tensors, and the model's {odd[0]} is none")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise UsageError(f"{type(module).__name__} has no trainable parameters")
        return cls(module, arguments, inputs, digests | {"structure": _digest(_structure(module).encode())})

    def has_a_row_for_each(self, vertices: int) -> bool:
        """Whether its weights fit only the vertices that it was trained on."""
        tables = (part.num_embeddings for part in self.module.modules() if isinstance(part, nn.Embedding))
        return "num_nodes" in (self.arguments or {}) or vertices in tables

    def change_since(self, digests: Mapping[str, str] | None) -> str | None:
        changed = [name for name, digest in self.digests.items() if (digests or {}).get(name, digest) != digest]
        return f"the {changed[0]} of {type(self.module).__name__} has changed since it was trained" if changed else None


class UsersClass:
    """The class that `--model` names. Making one runs its file.

    Args:
        takes_flags: False if the run's sizes say nothing about it, since an object was trained.
    """

    def __init__(self, named: NamedClass, *, takes_flags: bool = True) -> None:
        kind = named.load("model")
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UsageError(f"{named.home} has no subclass of torch.nn.Module named {named.name}")
        self.named, self._kind, self._options = named, kind, _parse_options(named.options)
        self.digests = {"file": _digest(named.file.read_bytes())} if named.file else {}
        self._open = [each for each in _named_parameters(kind.__init__)[1:] if each.name not in self._options]
        self.defaults: dict[str, Any] = {}
        """The flags that it takes, each with its own default or else with dgcn's."""
        for each in self._open if takes_flags else ():
            if (name := _MEANINGS.get(each.name, "")) in _FLAGS and each.default is not None:
                with suppress(UsageError):  # such as a list of widths, which no flag can stand for
                    default = None if each.default is each.empty else each.default
                    self.defaults[name] = declared(ModelOptions)[name].checked(default, name)

    def refuse_idle_flags(self, options: ModelOptions, task: str) -> None:
        for name in _FLAGS:
            is_used = name in self.defaults or (name, task) == ("hidden", "link")
            if not is_used and getattr(options, name) != declared(ModelOptions)[name].default:
                cause = f"{self.named.name} has no open parameter {_SPELLINGS[name][0]}"
                raise UsageError(f"{spelled(name)} would change nothing: {cause}")

    def arguments(self, options: ModelOptions, facts: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: getattr(options, name) for name in self.defaults} | {
            "features": facts["num_features"],
            "outputs": facts["num_classes"] or options.hidden,
            "vertices": facts["num_vertices"],
        }
        known = {each.name: values[meaning] for each in self._open if (meaning := _MEANINGS.get(each.name)) in values}
        for each in self._open:
            if each.name not in known and each.default is each.empty:
                example = f"{self.named.home}{':' if self.named.file else '.'}{self.named.name}:{each.name}=VALUE"
                raise UsageError(f"{self.named.name} needs {each.name}; give it as in --model {example}")
        return known | self._options

    def build(self, arguments: Mapping[str, Any]) -> nn.Module:
        try:
            return self._kind(**arguments)
        except Exception as error:
            call = f"{self.named.name}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
            raise UsageError(f"{call} failed: {type(error).__name__}: {error}") from error


def call(module: nn.Module, inputs: tuple[str, ...], data: Any, method: str = "__call__") -> Any:
    if inputs == ("data",):
        return getattr(module, method)(copy.copy(data))  # A model may assign to data.x.
    weighted = {"edge_weight": data.edge_weight} if "edge_weight" in inputs and data.edge_weight is not None else {}
    return getattr(module, method)(*(getattr(data, name) for name in inputs[:2]), **weighted)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Torch's, NumPy's and Python's generators give the same on all ranks, and are afterwards as they were."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    numpys, pythons = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        np.random.seed(divmod(seed, 2**32))
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)


def _parse_options(text: str) -> dict[str, Any]:
    """Python's literals, and bare words as text. Nothing is evaluated."""

    def value(node: ast.expr) -> Any:
        return _WORDS.get(node.id.lower(), node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

    with suppress(SyntaxError, ValueError, TypeError, RecursionError):
        match ast.parse(f"options({text})", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                options = {each.arg: value(each.value) for each in keywords if each.arg}
                if len(options) == len(keywords):
                    return options
    raise UsageError(f"a model's options are key=value,... with numbers, words or Python's literals, not {text!r}")


def _named_parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _inputs_of(module: nn.Module) -> tuple[str, ...]:
    parameters = _named_parameters(module.forward)
    names = [each.name for each in parameters]
    required = [each.name for each in parameters if each.default is each.empty]
    if not names:  # *args
        return "x", "edge_index"
    if len(required) < 2 and not {"edge_index", "adj_t"} & set(names[1:2]):
        return ("data",) if names[0] in ("data", "batch", "graph") else ("x",)
    if lacking := [name for name in required[2:] if name != "edge_weight"]:
        raise UsageError(
            f"{type(module).__name__}.forward needs {lacking[0]}, but the trainer has only x, edge_index and "
            "edge_weight; train it from a script, with dgcn.distribute"
        )
    return "x", "edge_index", *(["edge_weight"] if "edge_weight" in names else [])


def _give_shapes(module: nn.Module, inputs: tuple[str, ...], features: int) -> None:
    """Lazy layers learn their widths on a graph of two vertices, since only layers that know them can be fused."""
    if not any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        return
    from torch_geometric.data import Data

    try:
        with torch.no_grad():
            call(module.cpu().eval(), inputs, Data(torch.zeros(2, features), torch.tensor([[0, 1], [1, 0]])))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"the model's lazy layers could not learn their widths ({cause}); give them") from error


def _structure(module: nn.Module) -> str:
    simple = (
        (path, name, value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str) and name != "training" and not name.startswith("_")
    )
    shapes = ((name, list(tensor.shape)) for name, tensor in module.state_dict().items())
    return repr([[type(part).__name__ for part in module.modules()], list(shapes), sorted(simple)])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
