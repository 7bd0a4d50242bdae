"""Kill a job at random moments, resume it, and compare the outcome with an unbroken run's.

    python -m scripts.bench.soak [--kills 50] [--graph Cora --root data]

Each trial is a run of its own that is killed once, with SIGKILL, and then finished with the same command. The victim is
one rank or all of them. Every other kill waits for a checkpoint to be half written, and a tenth fall in the start-up.
Other flags go to dgcn.train.
"""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors import safe_open

from scripts.bench.common import print_table

JOB = (
    "--graph synthetic --hidden 64 --epochs 30 --checkpoint-every 2 --nproc 2 --threads 1"
    " --reducer powersgd:rank=1 --activation-bits 8 --resume --quiet"
)
DEADLINE = 600
START_UP_SECONDS = 2.0


def outcome(run: Path) -> dict[str, object]:
    """The best weights, the whole final state, and every epoch's numbers."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    with safe_open(max((run / "checkpoints").glob("*.safetensors")), "numpy") as last:
        return {
            "model.safetensors": hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest(),
            "the last checkpoint": last.metadata()["sha256"],
            "metrics.jsonl": [{**line, "seconds": None} for line in lines],
        }


def epochs_done(run: Path) -> int:
    with suppress(FileNotFoundError):
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    return -1


def half_written(run: Path) -> bool:
    return any((run / "checkpoints").glob("*.partial"))


def kill_once(command: list[str], run: Path, epoch: int, delay: float, in_a_write: bool, victim: int | None) -> bool:
    """False if the job finished first. `victim` picks one of the job's ranks, and None all its processes."""
    job = psutil.Popen(command, stderr=subprocess.DEVNULL)
    family: list[psutil.Process] = []
    try:
        end = time.monotonic() + DEADLINE
        while job.poll() is None and epochs_done(run) < epoch and time.monotonic() < end:
            time.sleep(0.002)
        time.sleep(delay)
        with suppress(psutil.NoSuchProcess):
            family = job.children(recursive=True)
        while in_a_write and job.poll() is None and not half_written(run) and time.monotonic() < end:
            time.sleep(0.0001)
        kill([*family, job] if victim is None or not family else [family[victim % len(family)]])
        return job.wait(60) != 0 and not (run / "summary.json").exists()
    finally:
        kill([*family, job])


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill-seed", type=int, default=0, help="chooses the moments and the victims")
    options, flags = parser.parse_known_args()
    chance, counts = random.Random(options.kill_seed), Counter[str]()

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "dgcn.train", *JOB.split(), *flags, "--out"]
        unbroken = Path(folder, "unbroken")
        subprocess.run([*command, unbroken], check=True, timeout=DEADLINE)
        expected, summary = outcome(unbroken), json.loads((unbroken / "summary.json").read_text())
        for trial in range(3 * options.kills):
            if counts["kills"] == options.kills:
                break
            run = Path(folder, f"trial{trial}")
            victim = chance.choice([None, *range(summary["world_size"])])
            moment = chance.randrange(summary["epochs"]), chance.uniform(0, 2 * summary["epoch_seconds"])
            in_a_write = counts["kills"] % 2 == 0
            if not in_a_write and chance.random() < 0.2:
                moment = -1, chance.uniform(0, START_UP_SECONDS)
            if not kill_once([*command, str(run)], run, *moment, in_a_write, victim):
                continue
            counts.update(kills=1, in_a_write=half_written(run), one_rank=victim is not None)
            counts["before_any"] += not any((run / "checkpoints").glob("*.safetensors"))
            subprocess.run([*command, run], check=True, timeout=DEADLINE)
            differing = [name for name, value in outcome(run).items() if value != expected[name]]
            counts["identical"] += not differing
            if differing:
                print(f"trial {trial} differs in {', '.join(differing)}", file=sys.stderr)

    header = ["Kills", "Of one rank only", "Inside a checkpoint write", "Before the first checkpoint", "Bitwise equal"]
    print_table(header, [[counts[name] for name in ("kills", "one_rank", "in_a_write", "before_any", "identical")]])
    return int(counts["identical"] != options.kills)


if __name__ == "__main__":
    sys.exit(main())
