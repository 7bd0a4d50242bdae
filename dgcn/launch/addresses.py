"""Host names, interfaces and addresses."""

from __future__ import annotations

import ipaddress
import itertools
import os
import re
import socket
import subprocess
from contextlib import suppress

from dgcn.errors import UsageError

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
INTERFACE_ADVICE = f"set {INTERFACE_VARIABLE} to an interface that all hosts share"
NCCL_INTERFACE_VARIABLE = "NCCL_SOCKET_IFNAME"
NCCL_INTERFACE_ADVICE = f"set {NCCL_INTERFACE_VARIABLE} to an interface that all hosts share"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> list[str]:
    """IPv4 addresses first; none for an unknown name."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])))


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, without IPv6's link-local ones."""
    import psutil

    states = psutil.net_if_stats()
    return {
        name: [
            entry.address
            for entry in sorted(entries, key=lambda entry: entry.family)
            if entry.family in (socket.AF_INET, socket.AF_INET6) and not entry.address.startswith("fe80")
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }


def chosen_address() -> str | None:
    """The address of the interface that the user named, if any."""
    name = os.environ.get(INTERFACE_VARIABLE, "").split(",")[0]
    if not name:
        return None
    usable = {name: addresses for name, addresses in interfaces().items() if addresses}
    if name not in usable:
        host = socket.gethostname()
        raise UsageError(f"{INTERFACE_VARIABLE} names {name!r}, but the interfaces of {host} are {', '.join(usable)}")
    return usable[name][0]


def point_nccl_at(address: str) -> None:
    """Left to itself, NCCL takes the first interface that it finds, which may lead nowhere. The user's choice stays."""
    if name := next((name for name, addresses in interfaces().items() if address in addresses), None):
        os.environ.setdefault(NCCL_INTERFACE_VARIABLE, f"={name}")  # without "=", eth1 would match eth10 too


def own_addresses() -> list[str]:
    """Where other hosts may reach this one, likeliest first. The hostname often resolves to loopback."""
    if chosen := chosen_address():
        return [chosen]
    mine = [address for addresses in interfaces().values() for address in addresses if not is_loopback(address)]
    named = resolve(socket.gethostname()) if len(mine) > 1 else []
    return [*sorted(mine, key=lambda address: (":" in address, address not in named))[:12], LOOPBACK]


def listen(address: str, port: int = 0) -> socket.socket:
    """An empty `address` stands for every interface, over IPv6 too where the host has it."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def nodes_in(node_list: str) -> list[str]:
    """The names in one of Slurm's lists: `rack[2-3]n[07,09],login` has five, starting with `rack2n07`."""

    def numbers(spans: str) -> list[str]:
        ends = re.findall(r"([0-9]+)(?:-([0-9]+))?", spans)
        return [str(n).zfill(len(first)) for first, last in ends for n in range(int(first), int(last or first) + 1)]

    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        parts = [numbers(part) if place % 2 else [part] for place, part in enumerate(re.split(r"[\[\]]", pattern))]
        names += map("".join, itertools.product(*parts))
    return names


def slurm_node_addresses(nodes: list[str]) -> list[str]:
    """A node's name need not be in DNS, but then Slurm knows its address."""
    found = {node: resolve(node) for node in nodes}
    if unknown := [node for node, addresses in found.items() if all(map(is_loopback, addresses))]:
        with suppress(OSError, subprocess.TimeoutExpired):
            command = ["scontrol", "--oneliner", "show", "node", ",".join(unknown)]
            shown = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
            for node, address in re.findall(r"NodeName=(\S+).* NodeAddr=(\S+)", shown):
                found[node] = resolve(address) + found.get(node, [])
    return list(dict.fromkeys(itertools.chain(*found.values())))
