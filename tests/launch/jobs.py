"""Real jobs under real launchers, and what they leave behind."""

import itertools
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import read_losses
from tests.support.ranks import kill_all, mpirun

SMALL_RUN = ("--graph", "synthetic", "--hidden", 8, "--device", "cpu")
EPOCHS = 5
FOR_EVER = ("--epochs", 10**8)
PATIENCE = 120
"""Seconds for anything that has no promised deadline; generous, since the machine may be busy."""

_PORTS = itertools.count(10000 + os.getpid() % 900 * 10)
"""Below those that the system hands out, which another test could be given before the job has started."""
_MARK = "DGCN_TEST_JOB"
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def eventually(condition, what, seconds=PATIENCE, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return value


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Job:
    """Commands that run as one job. A mark in the environment finds all their descendants, even orphans."""

    def __init__(self, folder, environment):
        self.folder, self.run = folder, folder / "run"
        self.log = folder / "output"
        self.commands = []
        self.environment = {**environment, _MARK: uuid.uuid4().hex}
        folder.mkdir()
        self.log.touch()

    def start(self, *command, **variables):
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env={**self.environment, **{name: str(value) for name, value in variables.items()}},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.commands.append(process)
        return self

    @property
    def output(self):
        return self.log.read_text()

    @property
    def errors(self):
        return [line for line in self.output.splitlines() if line.startswith("error: ")]

    def processes(self):
        found = []
        for process in map(_process_or_none, psutil.pids()):
            with suppress(psutil.Error):
                if process and process.environ().get(_MARK) == self.environment[_MARK]:
                    found.append(process)
        return found

    def rank(self, rank):
        launchers = {command.pid for command in self.commands}
        pythons = [process for process in self.processes() if process.name().startswith(("python", "pt_"))]
        for process in pythons:
            variables = process.environ()
            if next((variables[name] for name in _RANK_VARIABLES if name in variables), None) == str(rank):
                return process
        forks = (process for process in pythons if process.ppid() in launchers)
        return sorted(forks, key=lambda process: (process.create_time(), process.pid))[rank]

    def epochs(self):
        metrics = self.run / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def await_epoch(self, epoch=3):
        def reached():
            assert all(command.poll() in (None, 0) for command in self.commands), self.output
            return self.epochs() >= epoch

        eventually(reached, f"epoch {epoch}")
        return self

    def finish(self, seconds=PATIENCE):
        """The commands' exit statuses, once no process of the job is left."""
        try:
            eventually(lambda: all(command.poll() is not None for command in self.commands), "the job", seconds)
            eventually(lambda: not self.processes(), "the job's last processes", 10)
        except AssertionError as error:
            raise AssertionError(f"{error}; left: {self.processes()}\n{self.output}") from None
        return [command.returncode for command in self.commands]

    def succeed(self):
        assert not any(self.finish()), self.output
        return self

    def fail_with(self, *phrases, seconds=PATIENCE):
        """Every command fails, and the job shows exactly one error, which holds all the phrases."""
        assert all(self.finish(seconds)), self.output
        assert len(self.errors) == 1, self.output
        assert all(phrase in self.errors[0] for phrase in phrases), self.output
        return self

    def kill(self):
        kill_all(self.processes())
        for command in self.commands:
            command.wait()


class Site:
    """Where one test starts its jobs."""

    def __init__(self, folder: Path, shared):
        self.folder = folder
        self.shared = shared
        self._jobs = []

    def job(self, *, slurm=False):
        environment = dict(self.shared.environment)
        # In a shared folder, an mpirun that ends may remove what another has just made.
        environment["OMPI_MCA_orte_tmpdir_base"] = str(self.folder)
        if slurm:
            environment["SLURM_CONF"] = self.shared.slurm_configuration()
        self._jobs.append(Job(self.folder / f"job{len(self._jobs)}", environment))
        return self._jobs[-1]

    def launch(self, launcher, *arguments, size=2, options=(), **variables):
        """`python arguments` on `size` ranks. `options` go to the launcher; "by hand" has none to clean up after it."""
        job, python = self.job(slurm=launcher == "srun"), sys.executable
        if launcher == "by hand":
            return self.launch_each([arguments] * size, job=job, **variables)
        if launcher in ("python", "nproc"):
            return job.start(python, *arguments, *(("--nproc", size) if launcher == "nproc" else ()), **variables)
        if launcher == "torchrun":
            start = (python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
            return job.start(*start, "--nproc-per-node", size, *options, *arguments, **variables)
        start = mpirun(size) if launcher == "mpirun" else ("srun", "--kill-on-bad-exit=1", "-n", size)
        return job.start(*start, *options, python, *arguments, **variables)

    def launch_each(self, arguments_by_rank, job=None, **variables):
        job = job or self.job()
        rendezvous = {"WORLD_SIZE": len(arguments_by_rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank, arguments in enumerate(arguments_by_rank):
            job.start(sys.executable, *arguments, RANK=rank, **rendezvous, **variables)
        return job

    def train(self, launcher, *flags, module="dgcn.train", **options):
        return self.launch(launcher, *training(*flags, module=module), **options)

    def assert_same_curve(self, job):
        """The job's first losses are those of a single process."""
        assert read_losses(job.run)[:EPOCHS] == pytest.approx(self.shared.reference_losses(), abs=1e-4)

    def close(self):
        for job in self._jobs:
            job.kill()


def training(*flags, module="dgcn.train"):
    return ("-m", module, *SMALL_RUN, "--epochs", EPOCHS, "--out", "run", *flags)


def _process_or_none(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid)
