"""From a command line to a sweep's jobs. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn.errors import DgcnError, UsageError
from dgcn.launch import fail_early, outside_timeout, run_alone, run_command
from dgcn.launch.child import run_child
from dgcn.launch.discovery import discover
from dgcn.sweep.ending import conclude
from dgcn.sweep.ledger import Ledger
from dgcn.sweep.options import Sweep, parse_sweep
from dgcn.sweep.trials import Trial, jobs_of, trials_of

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        sweep = parse_sweep(arguments)
        jobs = jobs_of(sweep)
        firsts = [trials_of(sweep, job, lambda request: 1)[0] for job in jobs]
        starts_jobs = sweep.job is None and (len(jobs) > 1 or sweep.launcher is not None)
        if starts_jobs and (placement := discover()).size > 1:
            raise UsageError(f"this sweep starts its own ranks; run it without {placement.launcher}, with --launcher")
    except DgcnError as error:
        return fail_early(str(error))
    if starts_jobs:
        return run_alone(lambda: _start_jobs(sweep, firsts, arguments))

    def body(world: Communicator) -> int:
        from dgcn.sweep.job import run_trials

        if signal := run_trials(world, sweep, jobs[sweep.job or 0]):
            return 128 + signal
        if sweep.job is None:
            outside_timeout(world, lambda: conclude(sweep) if world.rank == 0 else None)
        return 0

    return run_command("dgcn.sweep", arguments, firsts[sweep.job or 0].config.launch, body)


def _start_jobs(sweep: Sweep, firsts: list[Trial], arguments: list[str]) -> int:
    """One after another, so that their times can be compared."""
    Ledger(sweep).begin(sweep, firsts[0])
    failures = 0
    for number, first in enumerate(firsts):
        launcher = sweep.launch_command(first.config.launch.nproc or 1)
        status, signal = run_child([*launcher, sys.executable, "-m", "dgcn.sweep", f"--job={number}", *arguments])
        if signal:
            return 128 + signal
        failures += bool(status)
    conclude(sweep, failures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
