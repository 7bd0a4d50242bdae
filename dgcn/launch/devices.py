"""Which GPU each rank gets, and which transport joins them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from dgcn.errors import UsageError
from dgcn.launch.options import LaunchOptions

Gpus = dict[str, int]
"""The GPUs that a rank may use, best first: its own index for each UUID. Indices differ between ranks."""

CONFINEMENT_ADVICE = (
    "ranks on one host cannot see each other's GPUs, as under Slurm's --gpus-per-task, and NCCL often fails then; "
    "ask for --gpus-per-node instead, or give srun --gpu-bind=none"
)


def usable_gpus(options: LaunchOptions) -> Gpus:
    """Empty for a run on the CPU. Where GPUs were asked for or allocated, having none is an error."""
    import torch

    if options.device == "cpu":
        return {}
    if not torch.cuda.is_available():
        if reason := _reason_to_expect_gpus(options, os.environ):
            cause = "finds no usable GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise UsageError(f"{reason}, but torch {torch.__version__} {cause}; pass --device cpu to use the CPU")
        return {}
    indices = list(range(torch.cuda.device_count()))
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # a script may have chosen already
    indices = sorted(indices[: options.gpus_per_node], key=lambda index: index != current)
    return {str(torch.cuda.get_device_properties(index).uuid): index for index in indices}


def assign_gpus(
    gpus: Sequence[Gpus], hosts: Sequence[str], backend: str, nccl_hosts: Sequence[str] = ()
) -> list[int | None]:
    """Each rank's device index: the least used of the GPUs that it sees.

    `nccl_hosts` are the ranks' NCCL_HOSTID. Ranks that differ in it may share a GPU, since NCCL takes it for two.
    """
    if not any(gpus):
        return [None] * len(gpus)
    if not all(gpus):
        bare = next(rank for rank, seen in enumerate(gpus) if not seen)
        raise UsageError(
            f"rank {bare} on {hosts[bare]} has no GPU while others do; give each rank one, or pass --device cpu"
        )
    users: Counter[tuple[str, str]] = Counter()
    taken: set[tuple[tuple[str, str], str]] = set()
    indices: list[int | None] = []
    for host, nccl_host, seen in zip(hosts, nccl_hosts or hosts, gpus, strict=True):
        gpu = min(((host, uuid) for uuid in seen), key=users.__getitem__)
        if (gpu, nccl_host) in taken and backend in ("auto", "nccl"):
            count = len({uuid for other, theirs in zip(hosts, gpus, strict=True) if other == host for uuid in theirs})
            raise UsageError(
                f"{hosts.count(host)} ranks on {host} would share {count} GPU{'s' * (count > 1)}, which NCCL refuses; "
                "start one rank per GPU, or pass --backend gloo to share through host memory, or --device cpu"
            )
        users[gpu] += 1
        taken.add((gpu, nccl_host))
        indices.append(seen[gpu[1]])
    return indices


def are_confined(gpus: Sequence[Iterable[str]], hosts: Sequence[str]) -> bool:
    """Whether two ranks of a host see different GPUs. Direct copies between GPUs need each to see the other."""
    views = {(host, frozenset(seen)) for host, seen in zip(hosts, gpus, strict=True)}
    return len(views) > len(set(hosts))


def _reason_to_expect_gpus(options: LaunchOptions, environment: Mapping[str, str]) -> str | None:
    if options.device == "cuda":
        return "--device cuda needs a GPU"
    if options.backend == "nccl":
        return "--backend nccl needs a GPU"
    allocated = [name for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS") if environment.get(name)]
    if environment.get("SLURM_GPUS_ON_NODE", "0") != "0":
        allocated.append("SLURM_GPUS_ON_NODE")
    if environment.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1", "NoDevFiles"):
        allocated.append("CUDA_VISIBLE_DEVICES")
    return f"this job was given GPUs ({allocated[0]}={environment[allocated[0]]})" if allocated else None
