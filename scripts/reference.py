"""Writes docs/reference.md from the docstrings of the public names: `python -m scripts.reference`."""

from __future__ import annotations

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = ("dgcn", "dgcn.nn", "dgcn.reducers", "dgcn.classic", "dgcn.partition", "dgcn.kernels")
ONLY = {"dgcn.kernels": ["Block"]}
"""The public names of modules whose `__all__` also serves the rest of the package."""
RETURNED = {"dgcn.Graph", "dgcn.Grid", "dgcn.Run"}
"""Classes that a program only receives, so that their constructors are private."""
FLAGS = "dgcn.partition.GraphRequest"
"""Its fields are the flags, which `--help` describes, and its methods are private."""

INTRODUCTION = """# API reference

`python -m scripts.reference` writes this page from the docstrings. [The library](library.md) shows these names in use.
"""
_NO_BREAK = "\N{NO-BREAK SPACE}"
_SECTION = re.compile(r"^(Args|Attributes|Shapes|Returns|Yields|Raises):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_ITEM = re.compile(r"^(\**[\w.]+(?:, \**\w+)*)(?: \(.*?\))?:(?=\s)", re.MULTILINE)


@dataclass
class Entry:
    name: str
    doc: str
    signature: inspect.Signature | None = None
    members: list[Entry] = field(default_factory=list)


def public_names(module: str) -> Iterator[Entry]:
    home = importlib.import_module(module)
    for name in sorted(ONLY.get(module, home.__all__), key=str.lower):
        value = getattr(home, name)
        if inspect.isclass(value):
            yield _class_entry(f"{module}.{name}", value)
        elif not inspect.ismodule(value):
            yield Entry(f"{module}.{name}", _doc(value), inspect.signature(value))


def section(doc: str, title: str) -> str:
    return "".join(textwrap.dedent(body) for found, body in _SECTION.findall(doc + "\n") if found == title)


def described(doc: str) -> set[str]:
    """The names that have an item under `Args:` or `Attributes:`."""
    items = _ITEM.findall(section(doc, "Args") + section(doc, "Attributes"))
    return {name.lstrip("*") for item in items for name in item.split(", ")}


def render() -> str:
    parts = [INTRODUCTION]
    for module in MODULES:
        parts.append(f"## `{module}`\n")
        for entry in public_names(module):
            parts += [_markdown(entry, "###"), *(_markdown(member, "####") for member in entry.members)]
    return "\n".join(parts)


def _doc(value: Any) -> str:
    """Its own, and neither an inherited one nor the signature that a dataclass puts in place of one."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def _class_entry(name: str, cls: type) -> Entry:
    constructed = name not in RETURNED and not issubclass(cls, Exception) and not inspect.isabstract(cls)
    entry = Entry(name, _doc(cls), inspect.signature(cls) if constructed else None)
    if name == FLAGS:
        return entry
    members: dict[str, Entry] = {}
    attributes: dict[str, str] = {}
    for base in reversed([base for base in cls.__mro__ if base.__module__.startswith("dgcn.")]):
        attributes |= _attribute_docs(base)
        for key, member in vars(base).items():
            function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
            if key.startswith("_") or not function.__doc__:
                continue
            if isinstance(function, property | cached_property):
                attributes[key] = _doc(function)
            elif inspect.isfunction(function):
                signature = inspect.signature(function)
                parameters = [item for item in signature.parameters.values() if item.name not in ("self", "cls")]
                members[key] = Entry(f"{cls.__name__}.{key}", _doc(function), signature.replace(parameters=parameters))
    entry.members = list(members.values())
    attributes = {key: text for key, text in attributes.items() if key not in described(entry.doc)}
    if entry.doc and attributes:
        items = "".join(f"{key}: {text}".replace("\n", "\n    ") + "\n" for key, text in attributes.items())
        items = section(entry.doc, "Attributes").rstrip() + "\n" + items
        rest = _SECTION.sub(lambda found: "" if found[1] == "Attributes" else found[0], entry.doc + "\n")
        entry.doc = f"{rest.rstrip()}\n\nAttributes:\n{textwrap.indent(items.strip(), '    ')}"
    return entry


def _attribute_docs(cls: type) -> dict[str, str]:
    """The strings that follow a class's fields. Python keeps them only in the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    return {
        name: inspect.cleandoc(after.value.value)
        for node, after in pairwise(definition.body)
        if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
        if not (name := node.target.id).startswith("_")
    }


class _Verbatim(str):
    """Text that a signature prints without quotes."""

    def __repr__(self) -> str:
        return self


def _type_name(annotation: Any) -> Any:
    if annotation is inspect.Signature.empty:
        return annotation
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):  # Without its module, which differs between versions of torch.
        text = re.sub(r"(\w+\.)+", "", inspect.formatannotation(text))
    return _Verbatim(text.replace(" ", _NO_BREAK))


def _call(name: str, signature: inspect.Signature) -> str:
    parameters = [item.replace(annotation=_type_name(item.annotation)) for item in signature.parameters.values()]
    returns = signature.empty if signature.return_annotation in (None, "None") else signature.return_annotation
    text = name + str(signature.replace(parameters=parameters, return_annotation=_type_name(returns)))
    text = re.sub(r"<(?:class|function) '?([\w.]+)[^>]*>", r"\1", text)  # A default's repr may hold an address.
    text = re.sub(r"(?<!,) ", _NO_BREAK, text)
    return textwrap.fill(text, 120, subsequent_indent="    ", break_on_hyphens=False).replace(_NO_BREAK, " ")


def _markdown(entry: Entry, level: str) -> str:
    def listed(found: re.Match[str]) -> str:
        body = _ITEM.sub(r"- `\1`:", textwrap.dedent(found[2]).strip("\n"))
        return f"**{found[1]}:**\n\n{body}\n\n"

    call = "" if entry.signature is None else f"```python\n{_call(entry.name, entry.signature)}\n```\n\n"
    text = _SECTION.sub(listed, entry.doc + "\n")
    return f"{level} `{entry.name}`\n\n{call}{text}".rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
