"""Decides which addresses a webhook may be sent to.

Without this, an admin token could make the broker call any service on its private network.
"""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx

from broker.errors import Problem

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

LOOKUP_SECONDS = 5

# Metadata servers, which hand out the VM's credentials, are link-local in IPv4 but not in IPv6.
_IPV6_METADATA = {ip_address("fd20:ce::254"), ip_address("fd00:ec2::254")}
_IPV6_UNICAST = ip_network("2000::/3")
# Older releases of Python take most of this range for public.
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")
_NAT64 = ip_network("64:ff9b::/96")
_ENDING_IN_IPV4 = [ip_network(n) for n in ("::/96", "::ffff:0:0:0/96", "64:ff9b:1::/48")]
_ISATAP = 0x5EFE


class Refused(Problem):
    def __init__(self, detail: str) -> None:
        super().__init__(422, "destination_refused", detail)


def parse(typed: str) -> httpx.URL:
    """The error never quotes the URL, which may hold a password."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(typed.strip())
        if (
            url.scheme in ("http", "https")
            and url.host
            and b"%" not in url.raw_host
            and (url.port is None or 0 < url.port < 2**16)
            and url.raw_host.decode().encode("idna")  # raises for an empty or overlong label
        ):
            return url.copy_with(fragment=None)
    detail = "`url` must be an http or https URL, such as https://hooks.example.com/broker."
    raise Problem(422, "invalid_url", detail)


def redacted(url: str) -> str:
    whole = httpx.URL(url)
    return str(
        whole.copy_with(userinfo=whole.userinfo and b"***", query=b"***" if whole.query else None)
    )


def refusal(address: Address, allowed: Networks) -> str | None:
    """Why this address may not be dialled, if so."""
    reached = _reached(address)
    for one in reached:
        if one.is_link_local or one.is_unspecified or one.is_multicast or one in _IPV6_METADATA:
            return (
                f"{one} is a link-local, metadata, multicast or unspecified address. Those are "
                "always refused, whatever the setting webhooks.allow_networks says."
            )
    for one in reached:
        if not _is_public(one) and not any(one in network for network in allowed):
            return (
                f"{one} is not a public address. To allow it, add its network, such as "
                f'"{ip_network(one)}", to the setting webhooks.allow_networks.'
            )
    return None


async def resolve(url: httpx.URL, allowed: Networks, threads: Executor | None) -> list[Address]:
    """The host's addresses that may be dialled. Raises `Refused` if it has only others."""
    try:
        found = [ip_address(url.host)]
    except ValueError:
        answers = await asyncio.get_running_loop().run_in_executor(
            threads, socket.getaddrinfo, url.raw_host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
        )
        found = [ip_address(answer[4][0]) for answer in answers]
    refusals = {address: refusal(address, allowed) for address in found}
    if all(refusals.values()):
        raise Refused(f"The destination is refused: {refusals[found[0]]}")
    return [address for address, refused in refusals.items() if not refused]


async def check(url: httpx.URL, allowed: Networks) -> None:
    """An early word to whoever adds an endpoint. A name that doesn't resolve yet passes."""
    with suppress(OSError):
        await asyncio.wait_for(resolve(url, allowed, None), LOOKUP_SECONDS)


def _reached(address: Address) -> list[Address]:
    """An IPv6 address may stand for an IPv4 one, or be a tunnel to one."""
    if isinstance(address, IPv4Address) or address.is_loopback or address.is_unspecified:
        return [address]
    ending = IPv4Address(address.packed[-4:])
    if address.ipv4_mapped or address in _NAT64:
        return [ending]
    inner = [address.sixtofour, *(address.teredo or ())]
    if int(address) >> 32 & 0xFCFF_FFFF == _ISATAP or any(address in n for n in _ENDING_IN_IPV4):
        inner.append(ending)
    return [*filter(None, inner), address]


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        return address.is_global and address in _IPV6_UNICAST
    return address.is_global and address not in _PROTOCOL_ASSIGNMENTS
