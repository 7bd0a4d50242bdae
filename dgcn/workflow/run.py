"""A run's folder, from Python."""

from __future__ import annotations

import os
import tempfile
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from dgcn._util.flags import Flag
from dgcn.comm import LocalCommunicator
from dgcn.config.settings import checked_settings
from dgcn.errors import UsageError
from dgcn.evaluate import options as evaluate_options
from dgcn.grid import Grid
from dgcn.predict import options as predict_options
from dgcn.runs.metrics_file import read_metrics
from dgcn.runs.stored import StoredRun, read_summary
from dgcn.trained.run import TrainedRun
from dgcn.workflow.ranks import ranks_of, split_grid

if TYPE_CHECKING:
    import pyarrow as pa


class Run:
    """A training run, from `dgcn.fit` or `dgcn.load`. All but `summary` and `scores` need to see its folder.

    Attributes:
        path: the folder.
        summary: the contents of `summary.json`; empty while the run is unfinished.
        scores: those of the best weights, such as `val_accuracy` and `test_accuracy`.
        config: every flag, as in `config.json`.
        metrics: the lines of `metrics.jsonl`.
        model: the best weights in plain PyG, on the CPU, as [export](export.md#in-python) describes it.
        predictions: what `predict()` returns.
    """

    def __init__(self, path: Path, summary: dict[str, Any], model: str | nn.Module | None) -> None:
        self.path, self.summary, self._users = Path(os.path.abspath(path)), summary, model
        splits = ("train_", "val_", "test_")
        self.scores = {name: value for name, value in summary.items() if name.startswith(splits) and value is not None}

    @property
    def config(self) -> dict[str, Any]:
        return StoredRun.read(self.path).flags

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path, warnings.warn)

    @cached_property
    def model(self) -> nn.Module:
        from dgcn.export.plain import plain_model

        return plain_model(TrainedRun(LocalCommunicator(), self.path, self._users, warnings.warn))

    @cached_property
    def predictions(self) -> pa.Table:
        table = self.predict()
        assert table is not None
        return table

    def predict(self, out: str | os.PathLike[str] | None = None, **settings: Any) -> pa.Table | None:
        """As `dgcn predict`, in this process alone; or on all ranks, if `grid` is one from `dgcn.start`.

        Args:
            out: the file to write. Without one, the rows are returned as an Arrow table.
            **settings: the command's other flags, such as `output="probabilities"` or `edges="new.csv"`.
        """
        from dgcn.predict.job import predict

        if out is None:
            from pyarrow import parquet

            if isinstance(grid := settings.get("grid"), Grid) and grid.world_size > 1:
                raise UsageError("on several ranks, predict needs a file to write; give it out=")
            with tempfile.TemporaryDirectory() as folder:
                self.predict(file := Path(folder, "predictions.parquet"), **settings | {"quiet": True})
                return parquet.read_table(file)
        given, grid = self._given(settings | {"out": os.fspath(out)}, predict_options.all_flags())
        config = replace(predict_options.make_config(given), module=self._module)
        with ranks_of(grid, config.launch, alone=True) as world:
            predict(world, config)
        return None

    def evaluate(self, **settings: Any) -> dict[str, Any]:
        """What `dgcn evaluate --json` prints. It runs where `predict` does.

        Args:
            **settings: the command's flags.
        """
        from dgcn.evaluate.job import score

        given, grid = self._given(settings | {"quiet": True}, evaluate_options.all_flags())
        config = replace(evaluate_options.make_config(given), module=self._module)
        with ranks_of(grid, config.launch, alone=True) as world:
            return score(world, config)

    def __repr__(self) -> str:
        scores = "".join(f", {name}={value:.4g}" for name, value in self.scores.items())
        return f"Run({str(self.path)!r}{scores})"

    @property
    def _module(self) -> nn.Module | None:
        return self._users if isinstance(self._users, nn.Module) else None

    def _given(self, settings: dict[str, Any], flags: dict[str, Flag]) -> tuple[dict[str, Any], Grid | None]:
        named = {"model": self._users} if isinstance(self._users, str) else {}
        given, grid = split_grid(named | settings | {"run": self.path})
        return checked_settings(given, flags), grid


def load(run: str | os.PathLike[str], model: str | nn.Module | None = None) -> Run:
    """Open the folder of a run, from `fit` or from the command. It runs no code that the folder names.

    Args:
        run: the folder.
        model: if the run trained a model of your own, its class as `--model` names it, or an object of that class.
            `model`, `predict` and `evaluate` need it.
    """
    path = Path(run).expanduser()
    StoredRun.read(path)
    return Run(path, read_summary(path), model)
