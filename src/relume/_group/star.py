"""Plain sockets between rank 0 and each other rank, for messages that must pass while a peer is frozen.

A collective can't do that: it waits for every rank, and can't tell which one is missing.
"""

from __future__ import annotations

import json
import os
import secrets
import select
import socket
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from relume._group import network
from relume._group.base import Group

_CONNECT_S = 5.0
_READ_BYTES = 1 << 16


class Link:
    """Lines of JSON over a socket. No call blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.is_open = connection, True
        self.unsent, self._unread = bytearray(), b""
        _links.add(self)

    def send(self, *messages: dict[str, Any]) -> None:
        """Send these, and what is left of earlier ones, as far as there is room."""
        self.unsent += b"".join(json.dumps(each).encode() + b"\n" for each in messages)
        with suppress(OSError):
            del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> list[dict[str, Any]]:
        """What has arrived. At the end of the stream, `is_open` turns false."""
        data = b""
        with suppress(OSError):
            data = self.socket.recv(_READ_BYTES)
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.is_open = bool(data)
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        with suppress(OSError):  # a helper process may hold the socket too
            self.socket.shutdown(socket.SHUT_WR)
        self.socket.close()


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _drop_links_in_child() -> None:
    """A loader's worker that held on to a socket would hide its rank's death."""
    for link in _links:
        link.socket.close()


os.register_at_fork(after_in_child=_drop_links_in_child)


def arrivals(links: dict[int, Link], timeout_s: float) -> Iterator[tuple[int, Link]]:
    """The links that have something to read, once any has or the time has passed."""
    poller, ranks = select.poll(), {link.socket.fileno(): rank for rank, link in links.items() if link.is_open}
    for descriptor in ranks:
        poller.register(descriptor, select.POLLIN)
    return ((ranks[descriptor], links[ranks[descriptor]]) for descriptor, _ in poller.poll(timeout_s * 1000))


def connect_star(group: Group) -> dict[int, Link]:
    """Collective. This rank's links, by peer. A rank that can't reach rank 0 has none."""
    if group.size == 1:
        return {}
    is_one_host = len(set(group.all_gather("hosts", network.host_identity()))) == 1
    with ExitStack() as stack:
        invitation = None
        if group.rank == 0:
            network.make_room_for_sockets(group.size)
            address = ("127.0.0.1" if is_one_host else "", 0)
            server = stack.enter_context(socket.create_server(address, backlog=2 * group.size))
            hosts = ["127.0.0.1"] if is_one_host else network.addresses_between_hosts()
            invitation = [hosts, server.getsockname()[1], secrets.token_hex(16)]
        hosts, port, token = group.all_gather("invitation", invitation)[0]
        connection = _call(hosts, port, f"{token}{group.rank:8}".encode()) if group.rank else None
        callers = sum(group.all_gather("called", connection is not None))
        if group.rank == 0:
            return _answer(server, token.encode(), callers)
        return {0: Link(connection)} if connection else {}


def _call(hosts: list[str], port: int, greeting: bytes) -> socket.socket | None:
    for host in hosts:
        with suppress(OSError):
            connection = socket.create_connection((host, port), _CONNECT_S)
            connection.sendall(greeting)
            return connection
    return None


def _answer(server: socket.socket, token: bytes, callers: int) -> dict[int, Link]:
    links: dict[int, Link] = {}
    server.settimeout(_CONNECT_S)
    with suppress(TimeoutError):
        while len(links) < callers:
            connection, greeting = server.accept()[0], b""
            connection.settimeout(_CONNECT_S)
            with suppress(OSError):
                greeting = connection.recv(len(token) + 8, socket.MSG_WAITALL)
            if greeting.startswith(token):
                links[int(greeting[len(token) :])] = Link(connection)
            else:
                connection.close()
    return links
