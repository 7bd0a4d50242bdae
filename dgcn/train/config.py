"""A run's whole configuration: the flags, over a preset, over a file, over the settings of the run being resumed."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcn._util.arguments import Options, options_from
from dgcn._util.flags import Tag, declared, rivals, spelled
from dgcn._util.named_code import refuse_unnamed
from dgcn.config import cagnet
from dgcn.config.classic import check_classic
from dgcn.config.file import read_settings
from dgcn.config.model import ModelOptions
from dgcn.config.parser import make_parser
from dgcn.config.run import LoopOptions, OutputOptions, ProductOptions
from dgcn.config.settings import training_flags
from dgcn.config.updates import UpdateOptions
from dgcn.errors import UsageError
from dgcn.launch.options import LaunchOptions
from dgcn.layout import GridShape
from dgcn.partition.request import GraphRequest
from dgcn.runs.record import CONFIG, RECORD
from dgcn.runs.stored import SINCE_FORMAT_2, StoredRun

if TYPE_CHECKING:
    from torch import nn

Callback = Callable[[dict[str, Any]], object]
"""Takes an evaluated epoch's line of metrics, and returns whether to stop."""


def _part(kind: type[Options]) -> cached_property[Options]:
    return cached_property(lambda config: options_from(kind, config.settings))


@dataclass(frozen=True)
class TrainConfig:
    """Each part is built and checked at first use, since a run's settings are whole only after `resuming`."""

    settings: Mapping[str, Any]
    """Those that were given, under their flags' names."""
    notes: tuple[str, ...] = ()
    """Remarks on how the command line was read."""
    download_only: bool = False
    source: StoredRun | None = None
    """The run that `--resume` or `--config` took settings from."""
    repeats: bool = False
    """The graph and any starting weights are meant to be those of `source`."""
    module: nn.Module | None = None
    """The model, if it came as an object."""
    callback: Callback | None = None

    launch = _part(LaunchOptions)
    model = _part(ModelOptions)
    updates = _part(UpdateOptions)
    product = _part(ProductOptions)
    loop = _part(LoopOptions)
    output = _part(OutputOptions)

    @cached_property
    def data(self) -> GraphRequest:
        request = options_from(GraphRequest, self.settings)
        request.check()
        return request

    def flags(self) -> dict[str, Any]:
        """Every setting, under its flag's name."""
        parts = (self.data, self.launch, self.model, self.updates, self.product, self.loop, self.output)
        return {name: value for part in parts for name, value in asdict(part).items()}

    def reproducible_flags(self) -> dict[str, Any]:
        """What `--config` needs to repeat this run from any folder."""
        flags = _without(self.flags(), training_flags(Tag.ONE_OFF))
        origin = self.output.init_from and os.path.abspath(os.path.expanduser(self.output.init_from))
        model = str(self.model.users_class or self.model.model)
        return flags | asdict(self.data.absolute()) | {"init_from": origin, "model": model}

    def resuming(self, run: StoredRun | None, ranks: int) -> TrainConfig:
        """With the run's own value for each setting that was left out."""
        if run is None:
            return self.checked()
        own = _without(run.flags, declared(LaunchOptions) | training_flags(Tag.PER_JOB))
        if own.get("grid", "auto") != "auto" and GridShape.parse(own["grid"]).size != ranks:
            del own["grid"]
            if own.get("order") == "metis":  # It was cut for that grid.
                del own["order"]
        settings = _over_run(run, own, self.settings) | {"legacy": own.get("legacy", False)}
        return replace(self, settings=settings, source=run, repeats=False).checked()

    def checked(self) -> TrainConfig:
        flags = self.flags()
        self.output.check_resume(self.loop.runs)
        if self.product.schedule == "classic":
            check_classic(flags)
        model = self.model
        # The baseline may stand beside models that read the weights.
        if self.data.weight_column and not (model.weighs_edges or model.model == "mlp" or self.data.legacy):
            raise UsageError(f"--model {model.model} has no use for edge weights; leave out --weight-column")
        if model.is_users and self.product.dtype != "float32":
            raise UsageError("--dtype bf16 is for dgcn's own models")
        if model.is_users and model.users_class is None and self.module is None:
            raise UsageError(f"{model.model} stands for an object, which only dgcn.fit(model=...) can be given")
        if self.callback is not None and not self.loop.eval_every:
            raise UsageError("a callback is called at each evaluation, which --eval-every 0 turns off")
        return self


def parse_config(argv: Sequence[str]) -> TrainConfig:
    line = cagnet.translate(argv)
    return make_config(TrainConfig(given_flags(make_parser(), line.arguments), line.notes, line.download))


def make_config(config: TrainConfig) -> TrainConfig:
    """From the settings that were given, with any `preset` and `config` among them."""
    given = config.settings
    if "init" in given and "init_from" in given:
        raise UsageError("--init draws the first weights and --init-from reads them; choose one")
    if given.get("preset"):
        config = replace(config, settings=_over(given_flags(make_parser(), cagnet.PRESET.split()), given))
    if "config" in given:
        config = _with_file(config, Path(given["config"]).expanduser())
    if not config.output.resume:
        return config.checked()
    _ = config.launch
    config.output.check_resume(given.get("runs", 1))
    return config


def given_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    """argparse leaves the attributes that a namespace already has, so the absent flags stay None."""
    absent = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    return {name: value for name, value in vars(parser.parse_args(arguments, absent)).items() if value is not None}


def _with_file(config: TrainConfig, path: Path) -> TrainConfig:
    path, given = path / CONFIG if path.is_dir() else path, config.settings
    if path.name != CONFIG or not path.with_name(RECORD).exists():
        return replace(config, settings=_over(read_settings(path), given))
    run = StoredRun.read(path.parent)
    repeats = not given.keys() & {*_without(declared(GraphRequest), training_flags(Tag.SAME_GRAPH)), "init_from"}
    outgrown = SINCE_FORMAT_2 if run.flags.get("legacy") and not repeats else ()
    settings = _over_run(run, _without(run.flags, outgrown), given)
    return replace(config, settings=settings, source=run, repeats=repeats)


def _over_run(run: StoredRun, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A graph that is named in the other way than the run's is not read with the run's flags."""
    for name in ("model", "reducer"):
        if name in own and name not in given:
            refuse_unnamed(run.path, spelled(name), own[name])
    if (own.get("edges") and given.get("graph")) or (own.get("graph") and given.get("edges")):
        own = _without(own, declared(GraphRequest))
    if given.get("preset") and own.get("legacy") and own.get("normalize_features"):
        given = {**given, "divide_features": False}  # In format 1, the preset stood for that flag.
    return _over(own, given)


def _over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """A setting also displaces the one that it excludes."""
    displaced = rivals(GraphRequest, [name for name, value in upper.items() if value])
    if upper.get("normalize_features") is False:
        displaced.add("divide_features")
    return _without(lower, displaced) | dict(upper)


def _without(settings: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
