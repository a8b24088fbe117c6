"""Joining the group: each rank connects to rank 0, which checks that all can run one model."""

import json
import os
import secrets
import socket
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.ranks.link import TIMEOUT_SECONDS, Link, RankLostError
from omlx_lite.worker import device

TOKEN_BYTES = 16


@dataclass(frozen=True)
class Group:
    rank: int
    links: list[Link]  # on rank 0, one to each other rank; elsewhere, the one to rank 0
    memory_bytes: int  # the smallest budget of any rank


def is_follower() -> bool:
    return os.environ.get("MLX_RANK", "0") != "0"


def join_group(memory_bytes: int) -> Group | None:
    """Return None unless MLX's rank variables describe a group of several ranks."""
    try:
        rank, size = device.join_distributed_group()
        if size == 1:
            return None
        links = _connect_to_driver(rank) if rank else _accept_followers(size)
        versions = {name: version(name) for name in ("omlx-lite", "mlx", "mlx-lm")}
        versions["device"] = device.describe_backend()
        if rank:
            links[0].send_message([versions, memory_bytes])
            memory_bytes, mismatches = links[0].receive_message()
        else:
            reports = {link.peer_rank: link.receive_message() for link in links}
            memory_bytes = min(memory_bytes, *(num_bytes for _, num_bytes in reports.values()))
            mismatches = [
                f"{name} is {value} on rank 0, and {peer_versions.get(name)} on rank {peer_rank}"
                for peer_rank, (peer_versions, _) in reports.items()
                for name, value in versions.items()
                if peer_versions.get(name) != value
            ]
            for link in links:
                link.send_message([memory_bytes, mismatches])
    except (OSError, RuntimeError, ValueError, LookupError, RankLostError) as error:
        raise SetupError(
            f"The ranks cannot connect: {summarize_error(error)}. Check MLX_RANK, MLX_HOSTFILE "
            "and the firewall."
        ) from error
    if mismatches:
        raise SetupError(f"The ranks differ: {'; '.join(mismatches)}. Install the same on each.")
    return Group(rank, links, memory_bytes)


def _get_driver_host() -> str:
    """Return rank 0's address on the network that MLX uses."""
    address = os.environ.get("MLX_JACCL_COORDINATOR")
    address = address or json.loads(Path(os.environ["MLX_HOSTFILE"]).read_bytes())[0][0]
    return str(address).rpartition(":")[0]


def _accept_followers(size: int) -> list[Link]:
    host, token, links = _get_driver_host(), secrets.token_bytes(TOKEN_BYTES), dict[int, Link]()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        listener.settimeout(TIMEOUT_SECONDS)
        device.broadcast_integers([listener.getsockname()[1], *token])
        while len(links) < size - 1:
            connection, _ = listener.accept()
            connection.settimeout(TIMEOUT_SECONDS)
            greeting = connection.recv(TOKEN_BYTES + 1)
            if secrets.compare_digest(greeting[:-1], token):
                links[greeting[-1]] = Link(connection, greeting[-1])
            else:
                connection.close()
    return list(links.values())


def _connect_to_driver(rank: int) -> list[Link]:
    port, *token = device.broadcast_integers([0] * (1 + TOKEN_BYTES))
    connection = socket.create_connection((_get_driver_host(), port), TIMEOUT_SECONDS)
    connection.sendall(bytes([*token, rank]))
    return [Link(connection, 0)]
