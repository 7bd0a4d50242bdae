"""The job scripts, submitted as they are to a real Slurm."""

import re
import subprocess
import time
from contextlib import suppress

import pytest
import torch

from tests.launch.jobs import EPOCHS, FOR_EVER, eventually
from tests.support.commands import read_metrics
from tests.support.ranks import REPOSITORY

pytestmark = pytest.mark.cluster

FLAGS = ("--graph", "synthetic", "--hidden", 8, "--epochs", EPOCHS)


class Batch:
    def __init__(self, site, template, *flags, options=()):
        self.job = site.job(slurm=True)
        shrunk = ("--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", f"--output={self.job.log}", *options)
        script = REPOSITORY / "scripts/jobs" / template
        self.id = self.slurm("sbatch", "--parsable", *shrunk, script, *FLAGS, *flags).strip()

    def slurm(self, *command):
        job = self.job
        return subprocess.check_output(list(map(str, command)), env=job.environment, cwd=job.folder, text=True)

    def await_state(self, *states):
        def reached():
            state = re.search(r"JobState=(\w+)", self.slurm("scontrol", "show", "job", self.id))[1]
            return state in (*states, "COMPLETED", "FAILED") and state

        assert eventually(reached, " or ".join(states), pause=0.3) in states, self.job.output

    def await_restart(self, count):
        """Skip the minutes that Slurm makes a requeued job wait; return the epoch that it resumes from."""

        def resumed():
            if "JobState=PENDING" in self.slurm("scontrol", "show", "job", self.id):
                # Again each time, since Slurm may refuse so early a launch, and then delays or holds the job.
                for nudge in (("release", self.id), ("update", f"JobId={self.id}", "StartTime=now")):
                    with suppress(subprocess.CalledProcessError):  # it has started meanwhile
                        self.slurm("scontrol", *nudge)
            return re.findall(r"resuming +after epoch (\d+)", self.job.output)[count - 1 :]

        self.await_state("PENDING")
        time.sleep(1.1)  # a node rejects a launch in the second in which it revoked the job's credential
        epoch = int(eventually(resumed, "the restart", pause=0.5)[0])
        self.job.await_epoch(epoch + 3)
        return epoch


def test_requeueing_by_the_scheduler_and_at_the_time_limit(site):
    batch = Batch(site, "requeue.sbatch", *FOR_EVER, "--device", "cpu")
    job = batch.job
    job.run = job.folder / "runs" / batch.id
    job.await_epoch()
    batch.slurm("scontrol", "requeue", batch.id)
    first = batch.await_restart(1)
    batch.slurm("scancel", "--batch", "--signal=USR1", batch.id)  # what --signal sends ahead of the limit
    second = batch.await_restart(2)
    batch.slurm("scancel", batch.id)
    batch.await_state("CANCELLED")
    job.finish()
    assert re.findall(r"(SIG\w+) .* saved at epoch (\d+)", job.output)[:2] == [
        ("SIGTERM", str(first)),
        ("SIGUSR1", str(second)),
    ]
    assert [line["epoch"] for line in read_metrics(job.run)] == list(range(1, job.epochs() + 1))
    site.assert_same_curve(job)


def test_the_requeue_template_gives_up_on_a_mistake(site):
    batch = Batch(site, "requeue.sbatch", "--layers", "many")
    batch.await_state("FAILED")
    assert len(batch.job.errors) == 1 and "--layers" in batch.job.errors[0]


def test_the_cpu_template(site):
    batch = Batch(site, "cpu.sbatch", "--out", "run")
    batch.await_state("COMPLETED")
    site.assert_same_curve(batch.job)
    assert "over gloo" in batch.job.output


def test_the_gpu_template_never_falls_back_to_the_cpu(site):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    batch = Batch(site, "gpu.sbatch", "--device", "auto", options=["--gpus-per-node=2"])
    batch.await_state("FAILED")
    assert len(batch.job.errors) == 1 and "this job was given GPUs" in batch.job.errors[0]
