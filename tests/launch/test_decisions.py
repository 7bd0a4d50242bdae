"""What is decided from the environment: rank, threads, GPU and addresses."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dgcn.errors import UsageError
from dgcn.launch import LaunchOptions, addresses, numa
from dgcn.launch.devices import are_confined, assign_gpus, usable_gpus
from dgcn.launch.discovery import Placement, discover
from dgcn.launch.mpi_runtime import mpi_is_cuda_aware
from dgcn.launch.threads import CpuBudget, cgroup_quotas, cpu_budget, requested_threads, share_threads

SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "localhost"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, Placement()),
        (SBATCH, Placement()),
        (SRUN, Placement("srun", 5, 8, one_host=False)),
        ({**SRUN, "PMI_RANK": "5", "PMI_SIZE": "8", "SLURM_STEP_NUM_NODES": "1"}, Placement("srun", 5, 8)),
        ({**SRUN, **OPEN_MPI}, Placement("mpirun", 2, 4)),
        ({**SRUN, **HYDRA}, Placement("mpirun", 3, 4, one_host=False)),
        ({**SRUN, **OPEN_MPI, **TORCHRUN}, Placement("torchrun", 1, 6, one_host=False)),
    ],
)
def test_the_innermost_launcher_counts(environment, expected):
    assert discover(environment) == expected


@pytest.mark.parametrize(("rank", "size"), [("2", "2"), ("-1", "2"), ("", "2"), ("0", "0"), ("0", "two")])
def test_impossible_ranks_are_named(rank, size):
    with pytest.raises(UsageError, match=f"RANK={rank!r} and WORLD_SIZE={size!r}"):
        discover({"RANK": rank, "WORLD_SIZE": size})


@pytest.mark.parametrize(
    "options",
    [{"nproc": 0}, {"threads": -1}, {"timeout": 0}, {"timeout": float("nan")}, {"device": "cpu", "backend": "nccl"}],
)
def test_impossible_options_are_named(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        LaunchOptions(**options)


@pytest.mark.parametrize(
    ("budgets", "threads"),
    [
        ([CpuBudget(list(range(8)), {})] * 3, [2, 2, 2]),
        ([CpuBudget([0, 1], {})] * 5, [1] * 5),
        ([CpuBudget([0, 1, 2], {}), CpuBudget([3], {})], [3, 1]),
        ([CpuBudget(list(range(64)), {"container": 4.5})] * 2, [2, 2]),
        ([CpuBudget(list(range(64)), {"a": 4}), CpuBudget(list(range(64)), {"b": 6})], [4, 6]),
        ([CpuBudget([0], {}, requested=7)], [7]),
    ],
)
def test_threads_follow_from_cores_and_quotas(budgets, threads):
    assert share_threads(budgets) == threads


@given(st.integers(1, 200), st.integers(1, 50))
def test_unbound_ranks_divide_the_cores(cores, size):
    assert share_threads([CpuBudget(list(range(cores)), {})] * size) == [max(1, cores // size)] * size


def test_only_the_users_own_thread_count_is_a_request():
    placement = Placement("torchrun", 0, 2)
    assert requested_threads(placement, {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "x"}) is None
    assert requested_threads(placement, {"OMP_NUM_THREADS": "4,2", "TORCHELASTIC_RUN_ID": "x"}) == 4
    assert requested_threads(placement, {"OMP_NUM_THREADS": "1"}) == 1
    assert requested_threads(placement, {"OMP_NUM_THREADS": "many"}) is None


def test_an_allocation_that_slurm_does_not_enforce_is_kept(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("dgcn.launch.threads.usable_cores", lambda: list(range(64)))
    assert share_threads([cpu_budget(Placement("srun"), None)]) == [1]


LEFT, RIGHT = [0, 1, 4, 5], [2, 3, 6, 7]


@pytest.mark.parametrize(
    ("usable", "threads", "placed"),
    [
        ([[LEFT, RIGHT]] * 2, 2, [LEFT, RIGHT]),
        ([[LEFT, RIGHT]] * 4, 1, [LEFT, LEFT, RIGHT, RIGHT]),
        ([[LEFT, RIGHT]], 4, None),
        ([[LEFT, RIGHT]] * 3, 1, None),
        ([[LEFT, RIGHT]] * 2, 8, None),  # more threads than a node has
        ([[LEFT, [2]]] * 2, 1, None),
        ([[LEFT], [RIGHT]], 2, None),  # placed by the launcher
        ([[], []], 2, None),
    ],
)
def test_ranks_that_fill_the_numa_nodes_evenly_get_one_each(usable, threads, placed):
    assert numa.place_ranks(usable, [threads] * len(usable)) == (placed or [None] * len(usable))


def test_the_numa_nodes_are_those_of_the_usable_cpus_unless_openmp_binds(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{int(cpu in RIGHT)}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 0, 2, 5}, raising=False)
    monkeypatch.setattr(os, "environ", {})
    assert numa.usable_nodes(tmp_path) == [[0, 5], [2, 7]]
    os.environ["OMP_PLACES"] = "cores"
    assert numa.usable_nodes(tmp_path) == []


def test_quotas_of_both_cgroup_versions(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n3:cpu,cpuacct:/old\n4:memory:/other\n",
        "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    assert cgroup_quotas(tmp_path) == {}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_quotas(tmp_path).values()) == [2.5, 3]


@pytest.mark.parametrize(
    ("gpus", "hosts", "backend", "indices"),
    [
        ([{}, {}], "aa", "auto", [None, None]),
        ([{"x": 0, "y": 1}] * 2 + [{"u": 0, "v": 1}] * 2, "aabb", "auto", [0, 1, 0, 1]),
        ([{"x": 0, "y": 1}, {"u": 0, "v": 1}] * 2, "abab", "nccl", [0, 0, 1, 1]),
        ([{"x": 0}, {"y": 0}], "aa", "auto", [0, 0]),
        ([{"x": 0, "y": 1}] * 3, "aaa", "gloo", [0, 1, 0]),
    ],
)
def test_each_rank_gets_its_own_gpu(gpus, hosts, backend, indices):
    assert assign_gpus(gpus, list(hosts), backend) == indices


@pytest.mark.parametrize(
    ("gpus", "complaint"),
    [([{"x": 0}, {"x": 0}], "2 ranks on a would share 1 GPU.*--backend gloo"), ([{"x": 0}, {}], "rank 1 on a has no")],
)
def test_too_few_gpus(gpus, complaint):
    with pytest.raises(UsageError, match=complaint):
        assign_gpus(gpus, ["a", "a"], "auto")


def test_ranks_are_confined_only_if_they_differ_from_others_on_their_host():
    assert are_confined([["x"], ["x"], ["u"], ["v"]], "aabb")
    assert not are_confined([["x", "y"], ["y", "x"], ["u"]], "aab")


@pytest.mark.parametrize(
    ("answer", "switch", "aware"),
    [(None, None, False), (0, True, False), (1, False, False), (1, True, True), (1, None, True)],
)
def test_mpi_is_asked_whether_it_is_cuda_aware(answer, switch, aware):
    """Open MPI 4.1.6 of conda-forge answers 1 with its switch off. MPICH has no such switch, and old ones no answer."""
    library = SimpleNamespace() if answer is None else SimpleNamespace(MPIX_Query_cuda_support=lambda: answer)
    ctypes = mock.Mock(**{"CDLL.return_value": library})
    ctypes.c_bool.in_dll.side_effect = [ValueError() if switch is None else SimpleNamespace(value=switch)]
    mpi = SimpleNamespace(__file__="", Is_initialized=lambda: True, Is_finalized=lambda: False)
    with mock.patch.dict("sys.modules", {"mpi4py.MPI": mpi}), mock.patch("dgcn.launch.mpi_runtime.ctypes", ctypes):
        assert mpi_is_cuda_aware() is aware
        mpi.Is_initialized = lambda: False
        assert mpi_is_cuda_aware() is None


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"])
def test_allocated_gpus_never_turn_into_cpus(no_gpu, name):
    no_gpu.setenv(name, "1")
    with pytest.raises(UsageError, match=f"given GPUs .{name}=1.*--device cpu"):
        usable_gpus(LaunchOptions())
    assert usable_gpus(LaunchOptions(device="cpu")) == {}


def test_requested_gpus_never_turn_into_cpus(no_gpu):
    for options in (LaunchOptions(device="cuda"), LaunchOptions(backend="nccl")):
        with pytest.raises(UsageError, match="needs a GPU"):
            usable_gpus(options)
    no_gpu.setenv("CUDA_VISIBLE_DEVICES", "")
    assert usable_gpus(LaunchOptions(gpus_per_node=4)) == {}


def test_gpus_per_node_is_a_cap(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="xyz"[index]))
    assert usable_gpus(LaunchOptions(gpus_per_node=2)) == {"x": 0, "y": 1}
    assert usable_gpus(LaunchOptions(gpus_per_node=8)) == {"x": 0, "y": 1, "z": 2}


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("n1,b", "n1 b"),
        ("gpu[008-010,012]", "gpu008 gpu009 gpu010 gpu012"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("rack[2-3]n[07,09],login", "rack2n07 rack2n09 rack3n07 rack3n09 login"),
    ],
)
def test_slurms_lists_of_nodes(nodes, names):
    assert addresses.nodes_in(nodes) == names.split()


def test_the_interface_can_be_chosen(monkeypatch):
    monkeypatch.setattr(addresses, "interfaces", lambda: {"lo": ["127.0.0.1"], "ib0": ["192.0.2.7"], "down": []})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert addresses.own_addresses() == ["192.0.2.7"]
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        addresses.point_nccl_at(addresses.chosen_address())
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=ib0"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth9")
    with pytest.raises(UsageError, match=r"'eth9'.* are lo, ib0$"):
        addresses.own_addresses()
