"""How the ranks find rank 0 under each launcher, with nothing exported by hand."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import addresses
from dgcn.launch.discovery import LOOPBACK_NAMES, Placement
from dgcn.launch.mpi_runtime import start_matching_mpi

Endpoint = str | tuple[str, int]
"""A Unix socket's name, or an address and a port."""

_STORE_KEY = "dgcn/rank0"
_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_SLURM_PORTS = range(20000, 32000)  # below the ports that Linux hands out by itself
_SLURM_ATTEMPTS = 4
_FIRST_NODE_SECONDS = 3.0
_TURNS = 16
"""Attempts in which a rank gets round all the nodes of a step."""
_LARGEST_MESSAGE = 1024
"""Over MPI. Also the most that Open MPI's name service takes."""


class RootAddress(NamedTuple):
    """Where rank 0 may be listening. It travels as JSON."""

    token: str
    """Tells this job from another on the same port. It is no secret."""
    endpoints: list[Endpoint]

    @classmethod
    def decode(cls, text: str | bytes) -> RootAddress:
        token, endpoints = json.loads(text)
        return cls(token, [(address, port) for address, port in endpoints])


class Rendezvous(NamedTuple):
    """What a rank needs for the handshake."""

    look_up: Callable[[], RootAddress | None]
    """Called at each attempt to connect, since rank 0's address may arrive late, or be an earlier job's at first."""
    listener: socket.socket | None = None
    """Rank 0's only."""
    advice: str = ""
    """What to set when hosts cannot reach each other. There is none if the ranks are known to share one."""


def listen_on_free_port(only_at: str = "") -> tuple[socket.socket, str]:
    """A listener, by default on every interface, and its `RootAddress` as JSON."""
    reachable = [only_at] if only_at else addresses.own_addresses()
    listener = addresses.listen(only_at)
    port = listener.getsockname()[1]
    return listener, json.dumps(RootAddress(secrets.token_hex(8), [(address, port) for address in reachable]))


@contextmanager
def open_rendezvous(placement: Placement, timeout: float) -> Iterator[Rendezvous]:
    if placement.launcher == "srun":
        yield _from_slurm_step(placement)
    elif placement.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield _at_master_port(placement)
    else:
        # These launchers offer a way to publish an address, so any free port will do.
        listener, address = listen_on_free_port(_interface(placement)) if placement.rank == 0 else (None, None)
        publish = _publish_over_mpi if placement.launcher == "mpirun" else _publish_in_store
        with publish(placement, address, timeout) as read:
            advice = "" if placement.one_host else addresses.INTERFACE_ADVICE
            yield Rendezvous(lambda: RootAddress.decode(text) if (text := read()) else None, listener, advice)


def _from_slurm_step(placement: Placement) -> Rendezvous:
    """Tasks share nothing but the step's identity, so rank 0's address is derived from it."""
    token = _digest(*(os.environ.get(name, "") for name in _SLURM_STEP))
    if placement.one_host:
        name = f"\0dgcn-{token}"  # Linux's abstract namespace: no file to clean up, no port to collide
        listener = None
        if placement.rank == 0:
            listener = socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        return Rendezvous(lambda: RootAddress(token, [name]), listener)
    ports = [_SLURM_PORTS[int(_digest(token, str(n)), 16) % len(_SLURM_PORTS)] for n in range(_SLURM_ATTEMPTS)]
    if "MASTER_PORT" in os.environ:
        ports = [_master_port()]
    advice = "set MASTER_ADDR to an address of rank 0's node, and MASTER_PORT to a port that its firewall allows"
    _refuse_loopback_master(placement)
    if placement.rank == 0:
        return Rendezvous(lambda: RootAddress(token, []), _listen_on_first_free("", ports), advice)
    turns = _hosts_in_turn()

    def look_up() -> RootAddress:
        return RootAddress(token, [(host, port) for host in next(turns) for port in ports])

    return Rendezvous(look_up, None, advice)


def _hosts_in_turn() -> Iterator[list[str]]:
    """Where to look for rank 0 at each attempt.

    It is on the step's first node unless the step is heterogeneous or laid out by hand, which a task cannot tell. So
    when that node does not answer, the others are asked too.
    """
    if "MASTER_ADDR" in os.environ:
        yield from itertools.repeat(addresses.resolve(os.environ["MASTER_ADDR"]))
    nodes, start = addresses.nodes_in(os.environ.get("SLURM_STEP_NODELIST", "")), time.monotonic()
    first = addresses.slurm_node_addresses(nodes[:1])
    while time.monotonic() - start < _FIRST_NODE_SECONDS:
        yield first
    # A name server that all ranks ask at once may take minutes, and rank 0 may merely have been late.
    others: list[str] = []
    lookup = threading.Thread(target=lambda: others.extend(addresses.slurm_node_addresses(nodes[1:])), daemon=True)
    lookup.start()
    while lookup.is_alive():
        yield first
    for turn in itertools.cycle(range(max(1, min(_TURNS, len(others))))):
        yield first + others[turn::_TURNS]


def _refuse_loopback_master(placement: Placement) -> None:
    """Such a setting is often left over from a script for one host."""
    host, nodes = os.environ.get("MASTER_ADDR"), os.environ.get("SLURM_STEP_NUM_NODES", "1")
    is_whole_step = os.environ.get("SLURM_STEP_NUM_TASKS") == str(placement.size)
    if host in LOOPBACK_NAMES and nodes != "1" and is_whole_step and "LOCAL_WORLD_SIZE" not in os.environ:
        cure = "unset it" if placement.launcher == "srun" else "set it to an address of rank 0's node"
        raise UsageError(f"MASTER_ADDR={host} leads each of the step's {nodes} nodes only to itself; {cure}")


def _at_master_port(placement: Placement) -> Rendezvous:
    _refuse_loopback_master(placement)
    host, port = _master_address(), _master_port()
    token = _digest(str(port), os.environ.get("TORCHELASTIC_RUN_ID", ""))

    def look_up() -> RootAddress:
        hosts = [addresses.LOOPBACK] if placement.one_host else addresses.resolve(host)
        return RootAddress(token, [(address, port) for address in hosts])

    listener = _listen_on_first_free(_interface(placement), [port]) if placement.rank == 0 else None
    cause = f"MASTER_ADDR={host} serves one host only, so " if host in LOOPBACK_NAMES else ""
    return Rendezvous(look_up, listener, f"{cause}set MASTER_ADDR to an address of rank 0 that all hosts can reach")


@contextmanager
def _publish_over_mpi(placement: Placement, text: str | None, timeout: float) -> Iterator[Callable[[], str | None]]:
    """While open, the other ranks can ask for rank 0's `text`, and get None until it has arrived.

    Open MPI's messages hang between hosts if it picks a dead-end interface, such as a container bridge. Its name
    service goes through mpirun instead, which has found a way already.
    """
    world = start_matching_mpi(placement.rank, placement.size, placement.one_host, timeout)

    from mpi4py import MPI

    if placement.one_host or MPI.get_vendor()[0] != "Open MPI":
        received = _broadcast_text(world, text or "", timeout)
        yield lambda: received
        return
    service = f"dgcn-{os.environ.get('PMIX_NAMESPACE', '')}"

    def look_up() -> str | None:
        try:
            return text or MPI.Lookup_name(service)
        except MPI.Exception:
            return None

    if text:
        MPI.Publish_name(service, text)
    yield look_up
    if text:
        MPI.Unpublish_name(service, text)


def _broadcast_text(world: Any, text: str, timeout: float) -> str:
    """Rank 0's text. MPI's blocking calls would ignore deadlines and signals."""
    buffer = bytearray(text.encode().ljust(_LARGEST_MESSAGE))
    request = world.Ibcast(buffer, root=0)
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            raise CommunicationError(f"timed out after {timeout:g} s during start-up, waiting for rank 0 over MPI")
        time.sleep(0.001)
    return buffer.decode().rstrip()


@contextmanager
def _publish_in_store(placement: Placement, text: str | None, timeout: float) -> Iterator[Callable[[], str]]:
    """As `_publish_over_mpi`, through the store of torchrun or of the script's process group."""
    import torch.distributed as dist

    if placement.launcher == "process group":
        store = dist.distributed_c10d._get_default_store()
    else:
        advice = "give torchrun an address that all hosts can reach, with --master-addr or --local-addr"
        store = tcp_store(_master_address(), _master_port(), timeout, "torchrun", advice)
    if text:
        store.set(_STORE_KEY, text)
    # compare_set is the one way to read that does not wait for the key.
    yield lambda: store.compare_set(_STORE_KEY, "none", "none").decode().removeprefix("none")
    if text:
        store.delete_key(_STORE_KEY)


def tcp_store(host: str, port: int, timeout: float, owner: str, advice: str, serve: socket.socket | None = None) -> Any:
    """torch's store, at `owner`. Its server is given a listener, since its own would be open on every interface."""
    import torch.distributed as dist

    server: dict[str, Any] = {"is_master": True, "master_listen_fd": serve.detach()} if serve else {}
    try:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout), wait_for_workers=False, **server)
    except RuntimeError as error:
        raise CommunicationError(f"cannot reach {owner} at {host}:{port} during start-up; {advice}") from error


def _interface(placement: Placement) -> str:
    return addresses.LOOPBACK if placement.one_host else ""


def _listen_on_first_free(address: str, ports: list[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return addresses.listen(address, port)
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
