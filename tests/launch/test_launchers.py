"""Training and the doctor under each real launcher, with nothing exported by hand."""

import json
import re
import subprocess
import sys

import psutil
import pytest
import torch

from dgcn.launch.threads import usable_cores
from scripts.bench import network
from tests.launch.jobs import FOR_EVER, training
from tests.support.ranks import mpirun

pytestmark = pytest.mark.cluster

_BARE_SYSTEM = """
import os, sys
sys.modules["mpi4py"] = None
for name in ("sched_getaffinity", "sched_setaffinity", "sched_getscheduler", "sched_setscheduler"):
    delattr(os, name)
"""


def listening_addresses(job):
    connections = (connection for rank in range(2) for connection in job.rank(rank).net_connections("tcp"))
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("launcher", "backend"), [("nproc", "gloo"), ("mpirun", "gloo"), ("mpirun", "mpi"), ("torchrun", "gloo")]
)
def test_the_loss_curve_is_that_of_one_process(site, launcher, backend):
    job = site.train(launcher, *(["--backend", backend] if backend == "mpi" else [])).succeed()
    site.assert_same_curve(job)
    assert json.loads((job.run / "summary.json").read_text())["world_size"] == 2
    assert job.output.count(f"over {backend}") == 1 and not job.errors


@pytest.mark.parametrize("launcher", ["nproc", "srun"])
def test_two_jobs_share_a_host_and_listen_on_loopback_only(site, launcher):
    jobs = [site.train(launcher, *FOR_EVER) for _ in range(2)]
    for job in jobs:
        job.await_epoch(6)
        assert listening_addresses(job) == {"127.0.0.1"}
        for rank in range(2):
            job.rank(rank).suspend()  # it keeps its sockets, but leaves the cores to the other job
    for job in jobs:
        site.assert_same_curve(job)


def test_nproc_needs_no_mpi_no_fork_and_no_interface_called_lo(site):
    if reason := network.unavailable():
        pytest.skip(reason)
    (site.folder / "sitecustomize.py").write_text(_BARE_SYSTEM)
    # With torch loaded the ranks are started afresh, as on macOS.
    script = "import sys, torch, dgcn.train.cli as cli; sys.exit(cli.main())"
    rename = 'ip link set lo down && ip link set lo name lo0 && ip link set lo0 up && exec "$@"'
    command = ["sh", "-c", rename, "sh", sys.executable, "-c", script, *training("--nproc", 2)[2:]]
    job = site.job()
    job.start(*network.isolated(command), PYTHONPATH=f"{site.folder}:{job.environment['PYTHONPATH']}")
    site.assert_same_curve(job.succeed())


def test_the_soft_limit_on_open_files_is_raised(site):
    job = site.job().start("sh", "-c", 'ulimit -Sn 20 && exec "$@"', "sh", sys.executable, *training("--nproc", 5))
    site.assert_same_curve(job.succeed())


def test_a_bad_flag_is_one_line_under_mpirun(site):
    job = site.train("mpirun", "--hidden", "wide", size=3).fail_with("--hidden", "wide")
    assert "Traceback" not in job.output


@pytest.mark.parametrize(
    ("flags_by_rank", "cause"),
    [
        ([[], [], ["--no-such-flag"]], "--no-such-flag"),
        ([["--grid", "2x2"]] * 2, "needs 4 ranks"),
        ([["--nproc", 2]] * 2, "leave out --nproc"),
        ([["--backend", "mpi"]] * 2, "needs ranks started by mpirun"),
    ],
)
def test_a_mistake_fails_every_rank_with_one_line(site, flags_by_rank, cause):
    job = site.launch_each([training(*flags) for flags in flags_by_rank]).fail_with(cause)
    assert job.output.splitlines() == job.errors
    assert job.finish() == [2] * len(flags_by_rank)


def test_a_missing_file_is_one_line(site):
    job = site.train("nproc", "--graph", "nowhere/graph.npz").fail_with("nowhere/graph.npz")
    assert job.output.splitlines() == job.errors


def test_an_mpi4py_of_another_mpi_is_explained(site):
    """These are the variables of MPICH's launcher, without the channel through which its own library would connect."""
    mpirun(2)
    job = site.job()
    for rank in range(2):
        variables = {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}
        job.start(sys.executable, *training(), **variables)
    job.fail_with("started 2 ranks", "a world of 1", "MPI4PY_LIBMPI")
    assert job.output.splitlines() == job.errors


def test_a_rank_that_never_starts_mpi_ends_the_job(site):
    script = "from dgcn.launch.mpi_runtime import start_mpi; start_mpi(one_host=True, timeout=1)"
    job = site.job().start(*mpirun(1), sys.executable, "-c", script, ":", "-n", 1, "sleep", 1000)
    assert all(job.finish()) and "Timeout (0:00:01)" in job.output


def test_the_doctor_reports_every_rank_and_link(site):
    output = site.launch("nproc", "-m", "dgcn.doctor", "--device", "cpu", size=3).succeed().output
    threads = re.findall(r"^[012] +\S+ +cpu +(\d+) +\S.* gloo$", output, re.MULTILINE)
    assert len(threads) == 3 and all(int(count) <= max(1, len(usable_cores()) // 3) for count in threads)
    links = re.findall(r"^(rank 0 to rank \d|all to all).* [\d.]+ m?s +[\d.]+ [kMG]B/s$", output, re.MULTILINE)
    assert links == ["rank 0 to rank 1", "rank 0 to rank 2", "all to all"]


def test_the_mpi_backend_under_srun(site):
    environment = site.job(slurm=True).environment
    plugins = subprocess.run(["srun", "--mpi=pmix", "true"], env=environment, capture_output=True)
    if plugins.returncode:
        pytest.skip("Slurm cannot load PMIx; on Debian, install libpmix-dev")
    flags = ("-m", "dgcn.doctor", "--backend", "mpi", "--device", "cpu", "--threads", 3)
    output = site.launch("srun", *flags, options=["--mpi=pmix"]).succeed().output
    assert len(re.findall(r"^[01] +\S+ +cpu +3 .* mpi$", output, re.MULTILINE)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "gpus"), [("nccl", 2), ("gloo", 1)])
def test_ranks_on_gpus(site, backend, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA device{'s' * (gpus > 1)}")
    site.assert_same_curve(site.train("nproc", "--device", "cuda", "--backend", backend).succeed())
