"""Looking for rank 0 among the nodes of a Slurm step."""

import itertools
import threading
import time

from dgcn.launch import addresses, rendezvous


def test_a_slow_name_server_does_not_keep_a_rank_from_the_first_node(monkeypatch):
    answered = threading.Event()

    def look_up(nodes):
        assert nodes == ["n1"] or answered.wait(60)
        return nodes

    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-3]")
    monkeypatch.setattr(addresses, "slurm_node_addresses", look_up)
    monkeypatch.setattr(rendezvous, "_FIRST_NODE_SECONDS", 0)
    turns = rendezvous._hosts_in_turn()
    assert list(itertools.islice(turns, 5)) == [["n1"]] * 5
    answered.set()
    later = (hosts for hosts in turns if len(hosts) > 1 or time.sleep(0.01))
    assert list(itertools.islice(later, 2)) == [["n1", "n2"], ["n1", "n3"]]
