"""The address guard, as pure functions and over a fake resolver. Nothing here opens a socket."""

import socket
from ipaddress import IPv4Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duly.delivery.addresses import Denied, check_literal, literal, resolve
from duly.model.errors import Misuse

PUBLIC = "93.184.216.34"
NAMES = {
    "public.test": [PUBLIC, PUBLIC],
    "inside.test": ["10.1.2.3", "fd00::1"],
    "mixed.test": ["10.1.2.3", PUBLIC, "::ffff:127.0.0.1"],
}
LOOPBACK = (
    "127.0.0.1 127.0.0.1. 2130706433 0177.0.0.1 017700000001 0x7f.0.0.1 0X7F000001 127.1 127.0.1 "
    "::ffff:127.0.0.1 [::ffff:7f00:1] \uff11\uff12\uff17\u30020\u30020\u30021"
)
OTHERS = (
    "0 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1 192.0.0.8 "
    "224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 [::1] ::1%1 fe80::1%eth0 [fe80::1%25eth0] fc00::1 "
    "fec0::1 ff0e::1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: "
    "2001::1 2001:db8::1"
)


@pytest.fixture(autouse=True)
def _fake_resolver(monkeypatch):
    def getaddrinfo(host, port, *_):
        host.encode("idna")
        if not (addresses := NAMES.get(host.lower().rstrip("."))):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.delenv("DULY_ALLOW_HOSTS", raising=False)


@pytest.mark.parametrize("host", [*LOOPBACK.split(), *OTHERS.split()])
async def test_an_address_that_is_not_public_is_denied_however_it_is_spelled(host):
    with pytest.raises(Denied, match="DULY_ALLOW_HOSTS"):
        check_literal(host)
    with pytest.raises(Denied, match="DULY_ALLOW_HOSTS"):
        await resolve(host, 80)


@given(st.ip_addresses(network="10.0.0.0/8") | st.ip_addresses(network="127.0.0.0/8"))
def test_every_spelling_of_a_private_address_is_denied(address):
    number, (a, b, c, d) = int(address), address.packed
    forms = [f"{number}", f"{number:#x}", f"0{number:o}", f"{a}.{number & 0xFFFFFF}."]
    forms += [f"0{a:o}.{b:#x}.{c * 256 + d}"]
    assert {literal(form) for form in forms} == {IPv4Address(number)}
    forms += [f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{a:x}{b:02x}:{c:x}{d:02x}::1"]
    for form in forms:
        with pytest.raises(Denied):
            check_literal(form)


@pytest.mark.parametrize("host", [PUBLIC, "2606:2800::1", "64:ff9b::5db8:d822", "2002:5db8:d822::"])
async def test_a_public_address_passes(host):
    check_literal(host)
    assert await resolve(host, 80) == [host]


@pytest.mark.parametrize("host", LOOPBACK.split())
@pytest.mark.parametrize("setting", ["127.0.0.1", " hooks.test, 127.0.0.5/8 ,"])
async def test_an_allowed_address_passes_however_it_is_spelled(host, setting, monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", setting)
    check_literal(host)
    assert len(await resolve(host, 80)) == 1
    with pytest.raises(Denied):
        check_literal("10.0.0.1")


async def test_a_name_is_judged_by_its_addresses():
    check_literal("inside.test")
    assert await resolve("public.test", 80) == await resolve("mixed.test", 80) == [PUBLIC]
    with pytest.raises(Denied, match=r"inside\.test.*DULY_ALLOW_HOSTS"):
        await resolve("inside.test", 80)


async def test_allowing_a_name_allows_that_name_alone(monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", "Inside.Test")
    assert await resolve("inside.test.", 80) == NAMES["inside.test"]
    assert await resolve("mixed.test", 80) == [PUBLIC]
    with pytest.raises(Denied):
        check_literal("10.1.2.3")


async def test_a_range_allows_the_addresses_of_a_name_that_lie_in_it(monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", "fd00::/8")
    assert await resolve("inside.test", 80) == ["fd00::1"]


@pytest.mark.parametrize("host", ["unknown.test", "a..b"])
async def test_a_name_that_does_not_resolve_is_an_os_error(host):
    with pytest.raises(socket.gaierror):
        await resolve(host, 80)


@pytest.mark.parametrize("entry", ["10.0.0.0/33", "inside.test:80", "*", "http://inside.test"])
def test_a_mistake_in_the_setting_is_named(entry, monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", entry)
    with pytest.raises(Misuse, match="DULY_ALLOW_HOSTS holds"):
        check_literal(PUBLIC)
