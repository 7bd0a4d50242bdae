"""Many training runs on one set of ranks, since starting the ranks is most of a small run."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dgcn.launch import LaunchOptions, run_command
from dgcn.train.config import parse_config
from scripts.bench.common import Run


def run_batch(ranks: int, runs: Sequence[Sequence[object]], launcher: Sequence[str] = ()) -> list[Run]:
    """One run of `dgcn.train` for each list of flags. The weights are not kept, and peak memory is the batch's."""
    with tempfile.TemporaryDirectory() as folder:
        outs = [Path(folder, str(index)) for index in range(len(runs))]
        quiet = ["--quiet", "--checkpoint-every", "0"]
        lines = [[*map(str, flags), *quiet, "--out", str(out)] for flags, out in zip(runs, outs, strict=True)]
        Path(folder, "runs.json").write_text(json.dumps(lines))
        command = [*launcher, sys.executable, "-m", "scripts.bench.batch", str(ranks), f"{folder}/runs.json"]
        subprocess.run(command, check=True, timeout=3600)
        return [
            Run(
                json.loads((out / "summary.json").read_text()),
                list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines())),
                {},
            )
            for out in outs
        ]


def _serve(ranks: str, listing: str) -> int:
    def body(world) -> int:
        from dgcn.train.job import train

        for flags in json.loads(Path(listing).read_text()):
            if signal := train(world, parse_config(flags)).signal:
                return 128 + signal
        return 0

    return run_command("scripts.bench.batch", [ranks, listing], LaunchOptions(nproc=int(ranks)), body)


if __name__ == "__main__":
    sys.exit(_serve(*sys.argv[1:]))
