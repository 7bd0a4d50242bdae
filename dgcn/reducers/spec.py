"""From text such as "qsgd:bits=4" to a compressor."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from typing import Any

from dgcn._util.named_code import NamedClass
from dgcn.errors import UsageError
from dgcn.reducers.compressor import Compressor, require
from dgcn.reducers.presets import PRESETS, Preset

ENTRY_POINTS = "dgcn.reducers"
_OPTION_ALIASES = types.MappingProxyType({"reuse_query": "warm_start", "r": "rank", "b": "bits"})
_FORMAT_1_DEFAULTS = types.MappingProxyType({"powersgd": {"rank": 1}, "sketch": {"p2": 0}})


def build_compressor(spec: str | Compressor) -> tuple[str, str, Compressor]:
    """The canonical name, the spec with every option resolved, and the compressor."""
    if isinstance(spec, Compressor):
        kind = type(spec)
        preset = Preset(kind.__name__, "", "", kind)
        return preset.name, _resolved(f"{kind.__module__}.{kind.__name__}", preset, spec), spec
    address, preset, given = _parse(spec)
    with _naming(preset):
        compressor = preset.build(given)
    return preset.name, _resolved(address, preset, compressor), compressor


def format_1_spec(spec: str) -> str:
    """The spec that behaves today as `spec` did in a run of format 1. Users' own classes are not even imported."""
    name, _, options = (part.strip() for part in spec.partition(":"))
    if (preset := _built_in(name)) is None:
        return spec
    then = {"min_numel": 0, "min_k": 1, "take_adam_decay": False, **_FORMAT_1_DEFAULTS.get(preset.name, {})}
    then = {key: value for key, value in then.items() if key in preset.options()}
    with _naming(preset):
        return _resolved(preset.name, preset, preset.build(then | _parse_options(preset, options)))


def users_class(spec: str) -> NamedClass | None:
    """The code that building this reducer would run, unless it is a preset or has been installed as a reducer."""
    named = NamedClass.parse(spec)
    return None if named and entry_points(group=ENTRY_POINTS, name=named.address) else named


def _parse(spec: str) -> tuple[str, Preset, dict[str, Any]]:
    """A name that finds the preset from any folder, the preset, and the options that the spec gives."""
    require(isinstance(spec, str), f"a reducer is given as text such as 'qsgd:bits=4' or a Compressor, not {spec!r}")
    name, _, options = (part.strip() for part in spec.partition(":"))
    if built_in := _built_in(name):
        address, preset = built_in.name, built_in
    elif named := users_class(spec):
        address, preset, options = named.address, _from_class(named), named.options
    else:
        address, preset = name, _installed(name)
    with _naming(preset):
        return address, preset, _parse_options(preset, options)


@contextmanager
def _naming(preset: Preset) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"reducer {preset.name}: {error}") from None


def _resolved(address: str, preset: Preset, compressor: Compressor) -> str:
    """Leaves out the options of a user's class that no text could set to their value."""
    options = []
    for key in preset.options():
        with suppress(AttributeError, NameError, UsageError):  # NameError: a type hint that cannot be looked up
            value = getattr(compressor, key)
            text = _show(value)
            if "," not in text and _convert(key, text.strip(), typing.get_type_hints(preset.kind)[key]) == value:
                options.append(f"{key}={text}")
    return f"{address}:{','.join(options)}" if options else address


def describe_reducers() -> str:
    """Every reducer's name, aliases, and options with their defaults."""
    lines = []
    for preset in PRESETS:
        options = ", ".join(f"{key}={_show(value)}" for key, value in preset.options().items())
        lines += [preset.name + (f"  (also {preset.alias})" if preset.alias else ""), f"    {preset.summary}"]
        lines += textwrap.wrap(options, 100, initial_indent="    options: ", subsequent_indent=" " * 13)
    lines += [f"{point.name}\n    installed: {point.value}" for point in entry_points(group=ENTRY_POINTS)]
    lines.append(
        "\nGiving the size (k, ratio, block or rank; else bits) turns the defaults of min_numel and min_k off."
    )
    lines.append("Give options as NAME:key=value,key=value. Your own compressor: module.Class or file.py:Class.")
    return "\n".join(lines)


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_show, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _plain(name: str) -> str:
    return name.lower().replace("_", "-").replace(" ", "-")


def _spellings() -> dict[str, Preset]:
    aliases = {_plain(preset.alias): preset for preset in PRESETS if preset.alias}
    return aliases | {preset.name: preset for preset in PRESETS}


def _built_in(name: str) -> Preset | None:
    # Case decides first, because the aliases QSGD and TernGrad are not the presets qsgd and terngrad.
    aliases = {preset.alias: preset for preset in PRESETS if preset.alias}
    bare = name.replace("Reducer", "", 1)
    return aliases.get(bare) or _spellings().get(_plain(bare))


def _installed(name: str) -> Preset:
    known, installed = _spellings(), entry_points(group=ENTRY_POINTS)
    for point in installed.select(name=name):
        return dataclasses.replace(_from_class(NamedClass(point.module, point.attr)), name=name)
    close = difflib.get_close_matches(_plain(name), [*known, *installed.names], n=1)
    hint = f"did you mean {known[close[0]].name if close[0] in known else close[0]}? " if close else ""
    raise UsageError(f"there is no reducer {name!r}; {hint}--list-reducers shows them all")


def _from_class(named: NamedClass) -> Preset:
    name, kind = named.name, named.load("reducer")
    if not (isinstance(kind, type) and issubclass(kind, Compressor)):
        raise UsageError(f"{named.home} has no subclass of dgcn.reducers.Compressor named {name}")
    generates = inspect.isgeneratorfunction(kind.exchange) and not inspect.isabstract(kind)
    require(generates, f"{name} needs an exchange method that yields its requests")
    return Preset(name, "", "", kind)


def _suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f"did you mean {close}? " for close in difflib.get_close_matches(word, list(known), n=1))


def _parse_options(preset: Preset, text: str) -> dict[str, Any]:
    offered = preset.options()
    given: dict[str, str] = {}
    key = None
    for item in filter(None, (item.strip() for item in text.split(","))):
        if key is not None and "=" not in item and item[0].isdigit():
            given[key] += f",{item}"  # a list, as in bits=4,8
            continue
        word, has_value, value = item.partition("=")
        key = word.strip().replace("-", "_")
        key = key if key in offered else _OPTION_ALIASES.get(key, key)
        if key not in offered:
            choices = f"it takes {', '.join(offered)}" if offered else "it takes none"
            raise UsageError(f"there is no option {word.strip()!r}; {_suggest(key, offered)}{choices}")
        require(key not in given, f"option {key} is given twice")
        require(bool(has_value) or isinstance(offered[key], bool), f"option {key} needs a value, as in {key}=1")
        given[key] = value.strip() if has_value else "true"
    for key, default in offered.items():
        require(key in given or default is not dataclasses.MISSING, f"option {key} has no default and must be given")
    hints = typing.get_type_hints(preset.kind) if given else {}
    return {key: _convert(key, value, hints[key]) for key, value in given.items()}


def _convert(key: str, text: str, kind: Any) -> Any:
    arguments = typing.get_args(kind)
    if type(None) in arguments:
        return None if text.lower() == "none" else _convert(key, text, arguments[0])
    if typing.get_origin(kind) is tuple:
        items = text.strip("()[]").replace("/", ",").split(",")
        return tuple(_convert(key, item.strip(), arguments[0]) for item in items)
    if kind is bool:
        true, false = ("true", "on", "yes", "1"), ("false", "off", "no", "0")
        require(text.lower() in true + false, f"{key} must be true or false, not {text!r}")
        return text.lower() in true
    if kind is str:
        return text
    require(kind in (int, float), f"option {key} has a type that cannot be given as text")
    try:
        number = kind(text)
    except ValueError:
        number = math.nan
    finite = isinstance(number, int) or math.isfinite(number)
    require(finite, f"{key} must be {'a whole' if kind is int else 'a finite'} number, not {text!r}")
    return number
