"""From a placement to a connected world: meet, share out the cores and GPUs, and start the transport."""

from __future__ import annotations

import atexit
import os
import resource
import socket
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import addresses
from dgcn.launch.devices import assign_gpus, usable_gpus
from dgcn.launch.discovery import Placement, discover_in_script
from dgcn.launch.failure import describe
from dgcn.launch.lifeline import Lifeline
from dgcn.launch.meeting import meet
from dgcn.launch.mpi_runtime import start_matching_mpi
from dgcn.launch.options import LaunchOptions
from dgcn.launch.rendezvous import Invitation, Venue, invitation_to, open_venue
from dgcn.launch.threads import CpuBudget, cpu_budget, share_threads

if TYPE_CHECKING:
    from dgcn.comm import Communicator

_SOCKETS_PER_PEER = 4
"""On rank 0: the lifeline, the board, the world, and a row or column."""


@dataclass(frozen=True)
class _Seat:
    """What rank 0 decides for a rank."""

    threads: int
    gpu: int | None
    transport: str
    one_host: bool


def connect(options: LaunchOptions | None = None) -> Communicator:
    """Join the other ranks of this job, whatever started them. The caller closes the world."""
    options = options or LaunchOptions()
    placement = discover_in_script()
    if options.nproc not in (None, placement.size):
        raise UsageError(f"a script cannot start {options.nproc} ranks itself; run it with torchrun, mpirun or srun")
    lifeline = Lifeline(placement.rank, options.startup_timeout, show=lambda failure: None)
    try:
        gather_ranks(placement, lifeline)
        world = build_world(placement, options, lifeline)
        lifeline.part()
    except Exception as error:
        if lifeline.links:
            verdict = lifeline.fail(describe(error, f"rank {placement.rank}"))
            if isinstance(error, CommunicationError):
                error_type = UsageError if verdict.status == 2 else CommunicationError
                raise error_type(verdict.text.removeprefix("error: ")) from None
        raise
    finally:
        lifeline.close()
    # Peers learn of an early exit from the closed sockets; MPI's finalisation would keep them open for ever.
    atexit.register(_close_if_alive, weakref.ref(world))
    return world


def gather_ranks(placement: Placement, lifeline: Lifeline, venue: Venue | None = None) -> None:
    """Tie the lifeline. This comes before importing torch, so that even an early death is noticed."""
    if placement.size > 1:
        _allow_descriptors(_SOCKETS_PER_PEER * placement.size + 512)
        with nullcontext(venue) if venue else open_venue(placement, lifeline.patience) as opened:
            for link in meet(placement, opened, lifeline.patience):
                lifeline.add(link)
        lifeline.watch()


def _allow_descriptors(count: int) -> None:
    """The usual soft limit of 1,024 would end a job of a few hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def build_world(placement: Placement, options: LaunchOptions, lifeline: Lifeline) -> Communicator:
    budget = cpu_budget(placement, options.threads)  # before OpenMP loads, since it may pin this thread
    if options.backend == "mpi" and placement.size > 1:
        _require_mpi_launcher(placement)

    import torch

    from dgcn.comm import LocalCommunicator
    from dgcn.comm.staging import StagedCommunicator

    ends = next(filter(None, (link.ends() for link in lifeline.links.values())), None)
    request = {
        "host": socket.gethostname(),
        "remote": ends is not None,
        "cpus": asdict(budget),
        "gpus": usable_gpus(options),
        "backend": options.backend,
    }
    seat = _Seat(**lifeline.consult(request, _assign_seats))
    torch.set_num_threads(seat.threads)
    device = torch.device("cpu") if seat.gpu is None else torch.device("cuda", seat.gpu)
    if seat.gpu is not None:
        torch.cuda.set_device(device)
    if placement.size == 1:
        return LocalCommunicator(device)
    world = _start_transport(placement, options, lifeline, seat, ends[0] if ends else None)
    return world if world.device == device else StagedCommunicator(world, device)


def _assign_seats(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    backend = requests[0]["backend"]
    hosts = [request["host"] for request in requests]
    ranks_by_host = defaultdict(list)
    for rank, request in enumerate(requests):
        if request["backend"] != backend:
            raise UsageError(f"ranks differ in --backend: {backend} on rank 0, {request['backend']} on rank {rank}")
        ranks_by_host[request["host"]].append(rank)
    threads: dict[int, int] = {}
    for ranks in ranks_by_host.values():
        threads.update(zip(ranks, share_threads([CpuBudget(**requests[rank]["cpus"]) for rank in ranks]), strict=True))
    gpus = assign_gpus([request["gpus"] for request in requests], hosts, backend)
    transport = backend if backend != "auto" else "gloo" if gpus[0] is None else "nccl"
    one_host = not any(request["remote"] for request in requests)
    return [asdict(_Seat(threads[rank], gpu, transport, one_host)) for rank, gpu in enumerate(gpus)]


def _require_mpi_launcher(placement: Placement) -> None:
    """Without a process manager, starting MPI aborts or gives each rank a world of its own."""
    if placement.launcher == "nproc" or not any(
        name in os.environ for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
    ):
        raise UsageError("--backend mpi needs ranks started by mpirun, or by srun with --mpi=pmix or --mpi=pmi2")


def _start_transport(
    placement: Placement, options: LaunchOptions, lifeline: Lifeline, seat: _Seat, route: str | None
) -> Communicator:
    """`route` is this rank's address on its way to or from another host."""
    rank, size = placement.rank, placement.size
    if seat.transport == "mpi":
        everyone = start_matching_mpi(rank, size, placement.one_host, options.startup_timeout)

        from dgcn.comm.mpi_transport import MpiCommunicator

        with _advising(seat, "tell MPI which interface to use, as with --mca btl_tcp_if_include NAME"):
            return MpiCommunicator.over(everyone, options.timeout)

    from dgcn.comm.torch_transport import TorchCommunicator

    address = addresses.chosen_address() or route
    listener = addresses.listen_at(address or addresses.LOOPBACK) if rank == 0 else None
    offer = listener and invitation_to(listener, [address or addresses.LOOPBACK]).encode()
    invitation = Invitation.decode(lifeline.consult(offer, lambda offers: [offers[0]] * size))
    first_host, port = cast(tuple[str, int], invitation.endpoints[0])
    if seat.transport == "nccl":
        if seat.one_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = _tcp_store(first_host, port, listener, options.startup_timeout)
        return TorchCommunicator.over_nccl(store, rank, size, options.timeout)

    from dgcn.launch.board import Board

    venue = Venue(lambda: invitation, listener, addresses.INTERFACE_ADVICE)
    board = Board(rank, list(meet(placement, venue, options.startup_timeout)), options.timeout)
    with _advising(seat, addresses.INTERFACE_ADVICE):
        # A rank with no route of its own is on rank 0's host.
        return TorchCommunicator.over_gloo(board, rank, size, address or first_host, options.timeout)


@contextmanager
def _advising(seat: _Seat, advice: str) -> Iterator[None]:
    try:
        yield
    except CommunicationError as error:
        if seat.one_host:
            raise
        raise CommunicationError(f"{error}; {advice}") from error


def _tcp_store(host: str, port: int, listener: socket.socket | None, timeout: float) -> Any:
    """NCCL uses its store from threads of its own. Left to itself, TCPStore would listen on every interface."""
    import torch.distributed as dist

    try:
        return dist.TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
    except RuntimeError as error:
        raise CommunicationError(
            f"cannot reach rank 0 at {host} during start-up; {addresses.INTERFACE_ADVICE}"
        ) from error


def _close_if_alive(reference: weakref.ref[Communicator]) -> None:
    if (world := reference()) is not None:
        world.close()
