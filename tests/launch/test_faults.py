"""A fault on one rank ends the whole job in time, shows its cause once, and leaves no process behind."""

import re
import signal

import psutil
import pytest

from tests.launch import sabotage
from tests.launch.jobs import FOR_EVER, eventually, training
from tests.support.commands import read_metrics

pytestmark = pytest.mark.cluster

LAUNCHERS = ["nproc", "mpirun", "srun"]
PROMISED_SECONDS = 30
TIMEOUT = 5


def running(site, launcher, *flags, **options):
    return site.train(launcher, *FOR_EVER, *flags, module=sabotage.__name__, **options).await_epoch()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_killed_rank(site, launcher):
    job = running(site, launcher, "--grid", "2x2", size=4)
    victim = job.rank(3)
    victim.kill()
    assert all(job.finish(PROMISED_SECONDS))
    # Slurm and MPICH name the victim themselves, and may kill rank 0 before it has spoken.
    if job.errors or not re.search(rf"task 3: Killed|PID {victim.pid} RUNNING AT", job.output):
        job.fail_with(f"rank 3 (process {victim.pid}", "killed")


def test_rank_0_killed_with_no_launcher_to_end_the_others(site):
    job = running(site, "by hand", size=3)
    job.rank(0).kill()
    job.fail_with("rank 0", "died", seconds=PROMISED_SECONDS)


@pytest.mark.parametrize(("launcher", "backend"), [*((launcher, "gloo") for launcher in LAUNCHERS), ("mpirun", "mpi")])
def test_a_stalled_rank(site, launcher, backend):
    job = running(site, launcher, "--timeout", TIMEOUT, "--backend", backend)
    job.rank(1).suspend()
    job.fail_with(f"timed out after {TIMEOUT} s during ", "no answer from rank 1", seconds=TIMEOUT + PROMISED_SECONDS)
    assert "start-up" not in job.errors[0]


def test_a_rank_that_lives_but_never_arrives(site):
    job = running(site, "nproc", "--timeout", TIMEOUT)
    job.rank(0).send_signal(sabotage.HANG)
    job.fail_with(f"timed out after {TIMEOUT} s during ", seconds=TIMEOUT + PROMISED_SECONDS)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_exception(site, launcher):
    job = running(site, launcher)
    job.rank(1).send_signal(sabotage.RAISE)
    job.fail_with("rank 1: unexpected ZeroDivisionError", seconds=PROMISED_SECONDS)
    assert job.output.count("ZeroDivisionError: sabotaged") == 1


def test_running_out_of_memory(site):
    job = running(site, "nproc")
    job.rank(1).send_signal(sabotage.EXHAUST_MEMORY)
    job.fail_with("rank 1: out of memory", seconds=PROMISED_SECONDS)
    assert "Traceback" not in job.output


@pytest.mark.parametrize(
    ("launcher", "target", "number"),
    [
        ("nproc", "the launcher", signal.SIGINT),
        ("nproc", "the launcher", signal.SIGHUP),
        ("nproc", "one rank", signal.SIGTERM),
        ("mpirun", "the launcher", signal.SIGUSR1),
        ("srun", "one rank", signal.SIGUSR1),
    ],
)
def test_a_signal_saves_the_epoch_that_all_ranks_reached(site, launcher, target, number):
    job = running(site, launcher)
    (job.rank(1) if target == "one rank" else job.commands[0]).send_signal(number)
    statuses = job.finish(PROMISED_SECONDS)
    assert all(statuses) if launcher == "srun" else statuses == [128 + number]
    assert re.findall(rf"{number.name} .* saved at epoch (\d+)", job.output) == [str(job.epochs())]
    assert [int(re.sub(r"\D", "", path.name)) for path in job.run.glob("*/epoch-*")] == [job.epochs()]
    assert not job.errors


def test_ranks_die_with_their_supervisor(site):
    job = running(site, "nproc")
    job.commands[0].kill()
    assert job.finish(PROMISED_SECONDS) == [-signal.SIGKILL]


def test_ctrl_z_suspends_every_rank_until_the_job_is_continued(site):
    job = running(site, "nproc")
    job.commands[0].send_signal(signal.SIGTSTP)
    eventually(lambda: {process.status() for process in job.processes()} == {psutil.STATUS_STOPPED}, "all to stop")
    job.commands[0].send_signal(signal.SIGCONT)
    job.await_epoch(job.epochs() + 3)


def test_torchrun_restarts_and_carries_on(site):
    flags = (*FOR_EVER, "--resume", "--checkpoint-every", 2)
    job = site.train("torchrun", *flags, options=["--max-restarts", 1]).await_epoch(4)
    job.rank(1).kill()
    resumed = eventually(lambda: re.search(r"resuming +after epoch (\d+)", job.output), "the restart")
    reached = job.epochs()
    job.await_epoch(reached + 4).commands[0].terminate()
    job.finish(PROMISED_SECONDS)
    assert int(resumed[1]) >= 2
    assert [line["epoch"] for line in read_metrics(job.run)] == list(range(1, job.epochs() + 1))
    site.assert_same_curve(job)


def test_different_arguments(site):
    job = site.launch_each([training("--lr", 0.01), training("--lr", 0.02)])
    job.fail_with("different arguments", "--lr", "0.02 on rank 1")
    assert job.epochs() == 0


def test_different_data(site):
    """One edge differs, so sizes alone would not tell."""
    by_rank = []
    for rank in range(2):
        edges = site.folder / f"edges{rank}.csv"
        edges.write_text("".join(f"{(v + 1) % 40},{v}\n" for v in range(40)) + f"0,{10 + rank}\n")
        by_rank.append(("-m", "dgcn.train", "--edges", edges, "--random-labels", 2, "--out", "run"))
    assert site.launch_each(by_rank).fail_with("different data").epochs() == 0


@pytest.mark.parametrize(
    ("victim", "fault", "cause"),
    [
        (3, "os.kill(os.getpid(), signal.SIGKILL)", "died"),
        (0, "os.kill(os.getpid(), signal.SIGKILL)", "died"),
        (3, "sys.exit(1)", "left before the others"),
    ],
)
def test_every_survivor_in_a_script_names_the_rank_that_was_lost(site, victim, fault, cause):
    """On the diagonal from the victim, a rank waits only for innocent ones."""
    script = (
        "import os, signal, sys, dgcn\n"
        "grid = dgcn.start('2x2', device='cpu')\n"
        "for step in range(9):\n"
        f"    if step == 2 and grid.rank == {victim}: {fault}\n"
        "    grid.row_group.barrier(), grid.column_group.barrier()\n"
    )
    job = site.launch("by hand", "-c", script, size=4)
    assert all(job.finish()) and "by peer" not in job.output
    assert len(re.findall(rf"rank {victim} \(process {job.commands[victim].pid} on \S+\) {cause}", job.output)) == 3


def test_a_script_that_raises_does_not_hang_in_mpi(site):
    script = (
        "from dgcn.launch import LaunchOptions, connect\n"
        "world = connect(LaunchOptions(backend='mpi', device='cpu'))\n"
        "world.barrier()\n"
        "print('connected', flush=True)\n"
        "1 / (1 - world.rank)\n"
        "world.barrier()\n"
    )
    job = site.launch("mpirun", "-c", script)
    eventually(lambda: "connected" in job.output, "the ranks to connect")
    assert all(job.finish(PROMISED_SECONDS)) and "ZeroDivisionError" in job.output
