"""The handshake, agreeing and being asked to stop, on threads and on the pool's ranks."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from dgcn.comm import require_same
from dgcn.doctor.examination import Chart, warnings
from dgcn.doctor.links import partners
from dgcn.errors import CommunicationError, DataError, UsageError
from dgcn.launch import StopSignals, outside_timeout
from dgcn.launch.discovery import Placement
from dgcn.launch.handshake import Link, handshake
from dgcn.launch.heartbeat import Heartbeat
from dgcn.launch.key_value_store import KeyValueStore
from dgcn.launch.rendezvous import Rendezvous, RootAddress, listen_on_free_port, tcp_store


def shake_hands(callers, *, size, timeout=30, one_host=True):
    """The ranks that rank 0 admits, of `callers` given as (rank, size)."""
    listener, text = listen_on_free_port("127.0.0.1")
    root = RootAddress.decode(text)
    guest, host = Rendezvous(lambda: root), Rendezvous(lambda: root, listener, "set THIS")
    with ThreadPoolExecutor() as pool, socket.create_connection(root.endpoints[0]):  # a caller that stays silent
        for rank, their_size in callers:
            pool.submit(list, handshake(Placement("srun", rank, their_size), guest, timeout))
        return sorted(link.rank for link in handshake(Placement("srun", 0, size, one_host), host, timeout))


def test_a_silent_caller_holds_no_rank_up():
    assert shake_hands([(2, 3), (1, 3)], size=3) == [1, 2]


def test_missing_ranks_are_named_with_what_to_set():
    with pytest.raises(CommunicationError, match=r"ranks 1, 2 did not join within 0.1 s.*set THIS"):
        shake_hands([], size=3, timeout=0.1, one_host=False)


@pytest.mark.parametrize(
    ("callers", "complaint"), [([(1, 4)], "one of 4 ranks, but rank 0 as one of 3"), ([(1, 3)] * 2, "two processes")]
)
def test_ranks_that_do_not_fit_are_refused(callers, complaint):
    with pytest.raises(UsageError, match=complaint):
        shake_hands(callers, size=3)


def test_waiting_for_a_living_rank_has_a_deadline():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        heartbeat = Heartbeat(0, 0.1, show=print)
        heartbeat.add(Link(1, "rank 1", ours))
        with pytest.raises(CommunicationError, match="during start-up, waiting for rank 1"):
            heartbeat.finish()


def test_torchs_store_is_served_on_our_listener():
    """As it is for NCCL."""
    listener, text = listen_on_free_port("127.0.0.1")
    host, port = RootAddress.decode(text).endpoints[0]
    server = tcp_store(host, port, 60, "rank 0", "", listener)
    tcp_store(host, port, 60, "rank 0", "").set("key", "value")
    assert server.get("key") == b"value"


def slow_on_one_rank(world):
    return outside_timeout(world, lambda: time.sleep(4 * world.rank) or world.rank)


def test_long_work_is_outside_the_timeout(ranks):
    assert ranks.run(2, slow_on_one_rank, collective_timeout=3) == [0, 1]


def failing_on_one_rank(world):
    def work():
        if world.rank == 1:
            raise DataError("damaged")
        time.sleep(5)

    with pytest.raises(DataError, match="damaged"):
        outside_timeout(world, work)


def test_long_work_that_fails_on_one_rank_fails_on_all(ranks):
    ranks.run(2, failing_on_one_rank)


def disagreeing(world):
    require_same(world, "arguments", {"--lr": 0.1})
    with pytest.raises(UsageError) as caught:
        require_same(world, "arguments", {"--lr": 0.1, **({"--seed": 3} if world.rank == 2 else {})})
    return str(caught.value)


def test_a_difference_is_named_on_every_rank(ranks):
    message = "the ranks have different arguments: --seed is missing on ranks 0, 1, but 3 on rank 2"
    assert ranks.run(3, disagreeing) == [message] * 3


def differing_late(world):
    with pytest.raises(UsageError, match=r"98, 99, 0\] on rank 0, but .*98, 99, 1\] on rank 1$"):
        require_same(world, "data", {"sizes": [*range(100), world.rank]})


def test_of_long_values_the_part_that_differs_is_shown(ranks):
    ranks.run(2, differing_late)


def test_the_first_signal_is_kept_and_a_second_ctrl_c_interrupts():
    before = signal.getsignal(signal.SIGINT)
    with StopSignals() as outer:
        os.kill(os.getpid(), signal.SIGUSR1)
        with pytest.raises(KeyboardInterrupt), StopSignals() as inner:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.35)
            signal.raise_signal(signal.SIGINT)
    assert outer.received == inner.received == signal.SIGUSR1
    assert signal.getsignal(signal.SIGINT) is before


def test_the_doctor_measures_one_link_for_each_host_of_a_large_job():
    assert partners(list("aabb")) == [1, 2, 3]
    assert partners(list("aaaabbbbcccc")) == [1, 4, 8]


def test_the_doctor_warns_of_what_would_slow_or_break_a_run():
    chart = Chart("a", "cpu", 2, "native", "torch 1", cores=[0, 1, 2, 3], host_cores=16, bound_by_mpirun=False)
    assert list(warnings([chart, chart])) == []
    assert list(warnings([chart] * 3)) == ["a runs 6 threads on 4 cores; use fewer ranks or --threads"]
    assert list(warnings([chart, replace(chart, versions="torch 2")])) == ["other versions on rank 1: torch 2"]
    assert "4 of a's 16 cores" in next(warnings([replace(chart, bound_by_mpirun=True)]))


def test_every_rank_reads_every_entry_of_gloos_store():
    pairs = [socket.socketpair() for _ in range(29)]
    stores = [KeyValueStore(0, [ours for ours, _ in pairs], 30), *(KeyValueStore(1, [end], 30) for _, end in pairs)]

    def exchange(rank):
        stores[rank].set(str(rank), bytes(range(rank)))
        return [stores[rank].get(str(peer)) for peer in range(30)]

    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(exchange, range(30))) == [[bytes(range(rank)) for rank in range(30)]] * 30
