"""How the ranks find rank 0 under each launcher, with nothing exported by hand."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import addresses
from dgcn.launch.discovery import Placement
from dgcn.launch.mpi_runtime import share_text, start_matching_mpi

Endpoint = str | tuple[str, int]
"""A Unix socket's name, or an address and a port."""

_STORE_KEY = "dgcn/rank0"
_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT")
_SLURM_PORTS = range(20000, 32000)  # below the ports that Linux hands out by itself
_SLURM_ATTEMPTS = 4


@dataclass(frozen=True)
class Invitation:
    token: str
    """Tells this job from another on the same port. It is no secret."""
    endpoints: list[Endpoint]

    def encode(self) -> str:
        return json.dumps([self.token, self.endpoints])

    @classmethod
    def decode(cls, text: str | bytes) -> Invitation:
        token, endpoints = json.loads(text)
        return cls(token, [(address, port) for address, port in endpoints])


@dataclass(frozen=True)
class Venue:
    """Rank 0 holds the listener. The others ask for the invitation again at each attempt: it may be late or stale."""

    invitation: Callable[[], Invitation | None]
    listener: socket.socket | None = None
    advice: str = ""
    """What to set when hosts cannot reach each other."""


def invite(one_host: bool) -> tuple[socket.socket, Invitation]:
    """Listen on a free port."""
    reachable = [addresses.LOOPBACK] if one_host else addresses.own_addresses()
    listener = addresses.listen(one_host)
    return listener, invitation_to(listener, reachable)


def invitation_to(listener: socket.socket, reachable: list[str]) -> Invitation:
    port = listener.getsockname()[1]
    return Invitation(secrets.token_hex(8), [(address, port) for address in reachable])


@contextmanager
def open_venue(placement: Placement, timeout: float) -> Iterator[Venue]:
    if placement.launcher == "mpirun":
        with _over_mpi(placement, timeout) as venue:
            yield venue
    elif placement.launcher == "srun":
        yield _from_slurm_step(placement)
    elif placement.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield _at_master_port(placement)
    else:
        store = _existing_store(placement, timeout)
        yield _through_store(placement, store)
        if placement.rank == 0:
            store.delete_key(_STORE_KEY)


@contextmanager
def _over_mpi(placement: Placement, timeout: float) -> Iterator[Venue]:
    world = start_matching_mpi(placement.rank, placement.size, placement.one_host, timeout)
    listener, mine = invite(placement.one_host) if placement.rank == 0 else (None, None)
    with share_text(world, mine.encode() if mine else None, placement.one_host, timeout) as read:
        yield Venue(lambda: Invitation.decode(text) if (text := read()) else None, listener, addresses.INTERFACE_ADVICE)


def _from_slurm_step(placement: Placement) -> Venue:
    """Tasks share nothing but the step's identity, so the meeting point is derived from it."""
    token = _digest(*(os.environ.get(name, "") for name in _SLURM_STEP))
    if placement.one_host:
        name = f"\0dgcn-{token}"  # Linux's abstract namespace: no file to clean up, no port to collide
        listener = None
        if placement.rank == 0:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
        return Venue(lambda: Invitation(token, [name]), listener)
    ports = [_SLURM_PORTS[int(_digest(token, str(n)), 16) % len(_SLURM_PORTS)] for n in range(_SLURM_ATTEMPTS)]
    if "MASTER_PORT" in os.environ:
        ports = [_master_port()]
    advice = "set MASTER_ADDR to an address of the first node, and MASTER_PORT to a port that its firewall allows"
    if placement.rank == 0:
        return Venue(lambda: Invitation(token, []), _listen_on_first_free(False, ports), advice)
    if "MASTER_ADDR" in os.environ:
        hosts = addresses.resolve(os.environ["MASTER_ADDR"])
    else:
        hosts = addresses.slurm_node_addresses(addresses.first_node(os.environ.get("SLURM_STEP_NODELIST", "")))
    return Venue(lambda: Invitation(token, [(host, port) for port in ports for host in hosts]), None, advice)


def _at_master_port(placement: Placement) -> Venue:
    host, port = _master_address(), _master_port()
    token = _digest(str(port), os.environ.get("TORCHELASTIC_RUN_ID", ""))

    def invitation() -> Invitation:
        hosts = [addresses.LOOPBACK] if placement.one_host else addresses.resolve(host)
        return Invitation(token, [(address, port) for address in hosts])

    listener = _listen_on_first_free(placement.one_host, [port]) if placement.rank == 0 else None
    return Venue(invitation, listener, "set MASTER_ADDR to an address of rank 0 that all hosts can reach")


def _existing_store(placement: Placement, timeout: float) -> Any:
    import torch.distributed as dist

    if placement.launcher == "process group":
        return dist.distributed_c10d._get_default_store()
    host, port = _master_address(), _master_port()
    try:
        return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise CommunicationError(
            f"rank {placement.rank} cannot reach torchrun at {host}:{port}; give torchrun an address that all hosts "
            "can reach, with --master-addr or --local-addr"
        ) from error


def _through_store(placement: Placement, store: Any) -> Venue:
    listener = None
    if placement.rank == 0:
        listener, invitation = invite(placement.one_host)
        store.set(_STORE_KEY, invitation.encode())

    def read() -> Invitation | None:
        text = store.compare_set(_STORE_KEY, "none", "none")  # a read that does not wait for the key
        return None if text == b"none" else Invitation.decode(text)

    return Venue(read, listener, addresses.INTERFACE_ADVICE)


def _listen_on_first_free(one_host: bool, ports: list[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return addresses.listen(one_host, port)
    raise UsageError(f"rank 0 cannot listen on port {', '.join(map(str, ports))}; set MASTER_PORT to a free one")


def _master_address() -> str:
    if not os.environ.get("MASTER_ADDR"):
        raise UsageError("RANK and WORLD_SIZE are set but MASTER_ADDR is not; set it, or unset them to run alone")
    return os.environ["MASTER_ADDR"]


def _master_port() -> int:
    text = os.environ.get("MASTER_PORT", "")
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise UsageError(f"MASTER_PORT must be a port from 1 to 65535, not {text!r}")
    return int(text)


def _digest(*parts: str) -> str:
    return hashlib.sha256("/".join(parts).encode()).hexdigest()[:16]
