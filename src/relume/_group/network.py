"""Which network interface gloo should use between hosts, and room for its sockets."""

from __future__ import annotations

import fcntl
import functools
import ipaddress
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress

_SIOCGIFADDR = 0x8915
_CHANNELS = 3
_SPARE_DESCRIPTORS = 64


def host_identity() -> str:
    """Equal for processes that can reach each other over loopback."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    return f"{socket.gethostname()} {namespace}"


def host_address() -> str:
    """The address that gloo takes by itself."""
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        return "127.0.0.1"


def nccl_choice(setting: str, names: Sequence[str]) -> list[str]:
    """The interfaces that NCCL_SOCKET_IFNAME allows: a list of prefixes, after "^" to exclude and "=" to be exact."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    is_exact = setting.startswith("=")
    words = [word.strip() for word in setting.removeprefix("=").split(",") if word.strip()]
    return [name for name in names if any(name == w if is_exact else name.startswith(w) for w in words) != excludes]


def interfaces_between_hosts() -> list[str]:
    """Those to try, in order. With none, gloo's own choice stands."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "").strip()
    if os.environ.get("GLOO_SOCKET_IFNAME") or not (setting or ipaddress.ip_address(host_address()).is_loopback):
        return []
    names = [name for _, name in socket.if_nameindex() if name != "lo"]
    return nccl_choice(setting, names) if setting else nccl_choice("ib", names) + nccl_choice("^docker,virbr", names)


def addresses_between_hosts() -> list[str]:
    """Those at which other hosts may reach this one, the likeliest first."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") + interfaces_between_hosts()
    addresses = [*map(_address_of, chosen), host_address(), *(_address_of(name) for _, name in socket.if_nameindex())]
    return [each for each in dict.fromkeys(addresses) if each and not ipaddress.ip_address(each).is_loopback]


def _address_of(interface: str) -> str | None:
    with suppress(OSError), socket.socket() as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))[20:24])
    return None


@functools.cache
def make_room_for_sockets(size: int) -> None:
    """Each channel has a socket for every peer. The job keeps as many descriptors for itself as it had."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + _CHANNELS * size + _SPARE_DESCRIPTORS
    if soft != resource.RLIM_INFINITY:
        with suppress(OSError, ValueError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
