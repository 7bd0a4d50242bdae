"""`dgcn.fit`."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from dgcn._util.arguments import Value, one_of
from dgcn._util.flags import Flag, Tag
from dgcn._util.named_code import NamedClass
from dgcn.comm import together
from dgcn.config.settings import checked_settings, training_flags
from dgcn.errors import DgcnError, UsageError, error_named
from dgcn.launch.child import run_child
from dgcn.launch.discovery import discover_in_script
from dgcn.runs.assembly import distributed
from dgcn.runs.weights import Weights
from dgcn.train.config import Callback, TrainConfig, make_config
from dgcn.train.job import Outcome, train
from dgcn.train.kept import Kept
from dgcn.workflow.ranks import ranks_of, split_grid
from dgcn.workflow.run import Run

_SOURCES = {"config": Flag(None, "", Value(), Tag.NONE), "preset": Flag(None, "", one_of("cagnet"), Tag.NONE)}
"""The keywords that stand for other settings."""


def fit(graph: str | os.PathLike[str] | None = None, *, callback: Callback | None = None, **settings: Any) -> Run:
    """Train as `dgcn train` does, with the same result. Under a launcher, every rank calls it.

    Ctrl-C saves a checkpoint and raises `KeyboardInterrupt`; the other signals that end a job raise `SystemExit`.

    Args:
        graph: as `--graph`. Leave it out for `edges=`.
        callback: called after each evaluation with that epoch's line of `metrics.jsonl`. A true result ends the run
            there, as `patience` would. An exception passes on to the caller, once the epoch is recorded.
        **settings: the command's flags, such as `weight_decay=5e-4` or `residual=True`; None is the default. `model`
            may also be a `torch.nn.Module`, which ends with the best weights. `grid` may also come from `dgcn.start`,
            so that many calls share one connection. `nproc` starts the ranks in other processes, which cannot be given
            a module or a callback.
    """
    if not isinstance(graph, str | os.PathLike | None):
        raise UsageError(
            f"fit takes the name or path of a graph, not a {type(graph).__name__}; save a PyG Data with torch.save "
            "and give its path, or train it with dgcn.distribute"
        )
    if not (callback is None or callable(callback)):
        raise UsageError(f"a callback is a function, not a {type(callback).__name__}")
    given, grid = split_grid(settings | {"graph": graph and os.fspath(graph)})
    model = given.get("model")
    module = model if isinstance(model, nn.Module) else None
    given |= {} if module is None else {"model": f"{type(module).__name__}()"}
    given = checked_settings(given, training_flags() | _SOURCES)
    config = make_config(TrainConfig(given, module=module, callback=callback))

    if (config.launch.nproc or 1) > 1 and grid is None and discover_in_script().size == 1:
        if module is not None or callback is not None:
            raise UsageError(
                "nproc starts other processes, which cannot be given a module or a callback; name the model as "
                "'file.py:Class', or run this script with torchrun, mpirun or srun"
            )
        outcome = _in_other_processes(given)
    else:
        with ranks_of(grid, config.launch) as world:
            kept = Kept()
            if grid is not None:
                kept.get("grid", grid.shape, lambda: grid)
            outcome = train(world, config, kept=kept)
            if module is not None and not outcome.signal:  # A copy was trained, so that no hook stays on the module.
                with together(world):
                    best = {} if world.rank else Weights.read(Path(outcome.folder), warnings.warn).tensors
                module.load_state_dict(distributed(world, module, best))
    if outcome.signal:
        raise KeyboardInterrupt if outcome.signal == signal.SIGINT else SystemExit(128 + outcome.signal)
    named = NamedClass.parse(config.settings.get("model", ""))
    return Run(Path(outcome.folder), outcome.summary, str(named) if named else module)


def _in_other_processes(settings: dict[str, Any]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "settings.json"), Path(folder, "answer.json")
        request.write_text(json.dumps(settings))
        status, number = run_child([sys.executable, "-m", __package__, str(request), str(answer)])
        ending = json.loads(answer.read_text()) if answer.exists() else {}
    if "error" in ending:
        raise error_named(ending["error"])(ending["message"])
    if ending and not status:
        return Outcome(**ending)
    if number or status > 128:
        return Outcome({}, "", number or status - 128)
    raise DgcnError(f"the job ended with status {status}; its error is above")
