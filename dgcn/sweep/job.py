"""The trials that one set of ranks runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DivergenceError, UsageError
from dgcn.launch import outside_timeout
from dgcn.partition import GraphRequest, ensure_store
from dgcn.runs.console import Console
from dgcn.sweep.ledger import Ledger
from dgcn.sweep.options import Sweep
from dgcn.sweep.trials import label, trials_of
from dgcn.train.job import train
from dgcn.train.kept import Kept
from dgcn.train.summary import forget_peak_memory


def run_trials(world: Communicator, sweep: Sweep, job: Mapping[str, Any]) -> int:
    """Collective. Returns the signal that ended them early, if any.

    A trial whose settings are refused, or that diverges, is noted and passed over. Other errors would meet every trial.
    """
    console = Console(speaks=world.rank == 0, quiet=sweep.shared.get("quiet", False))

    def count_splits(request: GraphRequest) -> int:
        request = replace(request, order=None) if request.order == "metis" else request  # That one needs a grid.
        open_here = partial(ensure_store, request, show_progress=console.talks)
        return gather_json(world, outside_timeout(world, open_here).facts.num_splits)[0]

    trials, kept, ledger = trials_of(sweep, job, count_splits), Kept(console), None
    with together(world):
        if world.rank == 0:
            ledger = Ledger(sweep)
            if sweep.job is None:
                ledger.begin(sweep, trials[0])
            for trial in trials:
                ledger.note(trial)
    try:
        for number, trial in enumerate(trials, 1):
            place, summary, error = f"{number}/{len(trials)}  {label(trial.varied)}", None, None
            forget_peak_memory(world.device)
            try:
                outcome = train(world, trial.config, kept=kept)
            except (UsageError, DivergenceError) as failure:
                error, kept = str(failure), Kept(console)  # It may have stopped half way through a change of the graph.
                console.warn(f"{place} failed: {error}")
            else:
                if outcome.signal:
                    return outcome.signal
                summary = outcome.summary
                score = summary.get(name := f"val_{summary['metric']}")
                console.say("trial", place + ("" if score is None else f"  {name} {score:.4f}"))
            if ledger is not None:
                ledger.note(trial, summary, error)
    finally:
        if ledger is not None:
            ledger.save()
    return 0
