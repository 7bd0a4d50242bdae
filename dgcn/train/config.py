"""A run's whole configuration: the flags, over a preset, over a file, over the settings of the run being resumed."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dgcn._util.arguments import options_from
from dgcn.config import cagnet
from dgcn.config.file import read_defaults
from dgcn.config.model import ModelOptions
from dgcn.config.parser import make_parser
from dgcn.config.run import LoopOptions, OutputOptions, ProductOptions, check_run_options
from dgcn.config.updates import UpdateOptions
from dgcn.errors import UsageError
from dgcn.launch.options import LaunchOptions
from dgcn.layout import GridShape
from dgcn.partition.request import RIVALS, SAME_GRAPH, GraphRequest
from dgcn.runs.record import CONFIG, RECORD
from dgcn.runs.stored import SINCE_FORMAT_2, StoredRun
from dgcn.train.schedules import refuse_flags

_ONE_OFF = ("out", "overwrite", "resume", "quiet")
_OF_THE_JOB = frozenset({*(field.name for field in fields(LaunchOptions)), "runs"})
"""What a resumed run does not take from its earlier jobs."""
_OF_THE_GRAPH = frozenset(field.name for field in fields(GraphRequest))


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

    @cached_property
    def data(self) -> GraphRequest:
        return GraphRequest.from_arguments(self.settings)

    @cached_property
    def launch(self) -> LaunchOptions:
        return options_from(LaunchOptions, self.settings)

    @cached_property
    def model(self) -> ModelOptions:
        return options_from(ModelOptions, self.settings)

    @cached_property
    def updates(self) -> UpdateOptions:
        return options_from(UpdateOptions, self.settings)

    @cached_property
    def product(self) -> ProductOptions:
        return options_from(ProductOptions, self.settings)

    @cached_property
    def loop(self) -> LoopOptions:
        return options_from(LoopOptions, self.settings)

    @cached_property
    def output(self) -> OutputOptions:
        return options_from(OutputOptions, self.settings)

    def flags(self) -> dict[str, Any]:
        """Every setting, under its flag's name."""
        parts = (self.data, self.launch, self.model, self.updates, self.product, self.loop, self.output)
        return {name: value for part in parts for name, value in asdict(part).items()}

    def reproducible_flags(self) -> dict[str, Any]:
        """What `--config` needs to repeat this run from any folder."""
        flags = {name: value for name, value in self.flags().items() if name not in _ONE_OFF}
        origin = self.output.init_from and os.path.abspath(os.path.expanduser(self.output.init_from))
        return flags | asdict(self.data.absolute()) | {"init_from": origin}

    def resuming(self, run: StoredRun | None, ranks: int) -> TrainConfig:
        """With the run's own value for each setting that was left out."""
        if run is None:
            return self.checked()
        own = {name: value for name, value in run.flags.items() if name not in _OF_THE_JOB}
        if own.get("grid", "auto") != "auto" and GridShape.parse(own["grid"]).size != ranks:
            del own["grid"]
            if own.get("order") == "metis":  # It was cut for that grid.
                del own["order"]
        settings = _over_run(own, self.settings) | {"legacy": own.get("legacy", False)}
        return replace(self, settings=settings, source=run, repeats=False).checked()

    def checked(self) -> TrainConfig:
        self.flags()
        check_run_options(self.loop, self.output)
        refuse_flags(self)
        if self.data.weight_column and not self.model.weighs_edges and not self.data.legacy:
            raise UsageError(f"--model {self.model.model} has no use for edge weights; leave out --weight-column")
        return self


def parse_config(argv: Sequence[str]) -> TrainConfig:
    line, parser = cagnet.translate(argv), make_parser()
    given = _given(parser, line.arguments)
    if "init" in given and "init_from" in given:
        raise UsageError("--init draws the first weights and --init-from reads them; choose one")
    if given.get("preset"):
        given = _over(_given(parser, cagnet.PRESET.split()), given)
    config = TrainConfig(given, line.notes, line.download)
    if "config" in given:
        config = _with_file(config, Path(given["config"]).expanduser(), parser)
    if not config.output.resume:
        return config.checked()
    _ = config.launch
    check_run_options(LoopOptions(runs=given.get("runs", 1)), config.output)
    return config


def _given(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    """argparse leaves the attributes that a namespace already has, so the absent flags stay None."""
    absent = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    return {name: value for name, value in vars(parser.parse_args(arguments, absent)).items() if value is not None}


def _with_file(config: TrainConfig, path: Path, parser: argparse.ArgumentParser) -> TrainConfig:
    path, given = path / CONFIG if path.is_dir() else path, config.settings
    if path.name != CONFIG or not path.with_name(RECORD).exists():
        return replace(config, settings=_over(read_defaults(path, parser), given))
    run = StoredRun.read(path.parent)
    repeats = not given.keys() & {*(_OF_THE_GRAPH - SAME_GRAPH), "init_from"}
    outgrown = SINCE_FORMAT_2 if run.flags.get("legacy") and not repeats else ()
    own = {name: value for name, value in run.flags.items() if name not in outgrown}
    return replace(config, settings=_over_run(own, given), source=run, repeats=repeats)


def _over_run(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A graph that is named in the other way than the run's is not read with the run's flags."""
    if (own.get("edges") and given.get("graph")) or (own.get("graph") and given.get("edges")):
        own = {name: value for name, value in own.items() if name not in _OF_THE_GRAPH}
    if given.get("preset") and own.get("legacy") and own.get("normalize_features"):
        given = {**given, "divide_features": False}  # In format 1, the preset stood for that flag.
    return _over(own, given)


def _over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """A setting also displaces the one that it excludes."""
    displaced = {other for pair in RIVALS for name, other in (pair, pair[::-1]) if upper.get(name)}
    if upper.get("normalize_features") is False:
        displaced.add("divide_features")
    return {name: value for name, value in lower.items() if name not in displaced} | dict(upper)
