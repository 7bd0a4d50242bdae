"""Steps that are not a few like tasks on one node: many nodes, unlike components, and a terminal."""

import pty
import shlex
import subprocess
import sys

import pytest

from tests.launch.jobs import PATIENCE, training
from tests.support.ranks import REPOSITORY

pytestmark = pytest.mark.cluster

_MEET = """
from dgcn.launch.discovery import discover
from dgcn.launch.heartbeat import Heartbeat
from dgcn.launch.world import join_ranks
placement = discover()
heartbeat = Heartbeat(placement.rank, 100, print)
join_ranks(placement, heartbeat)
heartbeat.finish()
if placement.rank == 0:
    print(f"{1 + len(heartbeat.links)} ranks met")
"""


def beside_cluster(site, nodes, *command):
    site.shared.slurm_configuration()  # which skips the test where there is no Slurm
    return site.job().start(REPOSITORY / "scripts/with_slurm.sh", *command, NODES=nodes)


def test_the_ranks_of_fifty_nodes_meet(site):
    """srun opens a port for every 48 nodes."""
    assert "50 ranks met" in beside_cluster(site, 50, "srun", "-N", 50, sys.executable, "-c", _MEET).succeed().output


def test_a_heterogeneous_step_trains(site):
    task = sys.executable, *training()
    step = "srun", "-N1", "-n1", "-c2", *task, ":", "-N1", "-n2", *task
    site.assert_same_curve(beside_cluster(site, 2, "salloc", "-N2", "-n8", "--exclusive", *step).succeed())


@pytest.mark.parametrize(
    ("typed", "size"),
    [("{python}", 1), ("srun --overlap -n 2 {python}", 2), (None, 3)],
    ids=["in the shell", "srun in the shell", "no shell"],
)
def test_a_process_in_a_terminal_waits_only_for_ranks_that_exist(site, typed, size):
    (site.folder / "meet.py").write_text(f"import sys; sys.stdout = open('met', 'a', 1){_MEET}")
    python = [sys.executable, "meet.py"]
    command = ["srun", "-n", "3", "--pty", *(["bash", "--norc"] if typed else python)]
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as keys, open(terminal) as screen:
        if typed:
            print(typed.format(python=shlex.join(python)), "; exit", file=keys, flush=True)
        options = {"env": site.job(slurm=True).environment, "cwd": site.folder, "timeout": PATIENCE}
        subprocess.run(command, stdin=screen, stdout=screen, check=True, **options)
    assert (site.folder / "met").read_text() == f"{size} ranks met\n"


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_master_address_for_one_host_is_named(site, by_hand):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "MASTER_ADDR": "localhost"}
    job = site.job()
    for rank in range(2):
        own = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 1} if by_hand else {}
        job.start(sys.executable, *training(), SLURM_PROCID=rank, **step, **own)
    job.fail_with("MASTER_ADDR=localhost leads each of the step's 2 nodes only to itself")
