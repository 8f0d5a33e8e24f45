"""What is etcd's own: the setting, TLS, passwords, failover, watches and outages."""

import asyncio
import contextlib
import secrets
import shutil
import time
import traceback
from urllib.parse import quote

import pytest

from duly.cluster import etcd_gateway
from duly.cluster.etcd import EtcdCoordinator
from duly.cluster.port import Assignment, CoordinatorUnavailable, Member, View
from duly.model.errors import Misuse
from tests.support.etcd import EtcdServer
from tests.support.programs import program, run
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE, until

PASSWORD = "hunter2,@/#%"
A, B = Member("a", "a", worker_id=1), Member("b", "b", worker_id=2)


@pytest.fixture
async def link(etcd_program):
    shared, links = secrets.token_hex(8), []

    def make(setting, namespace=shared):
        links.append(EtcdCoordinator(setting, namespace, 600))
        return links[-1]

    yield make
    for each in links:
        await each.close()


def signed(url, password=PASSWORD):
    return url.replace("://", f"://root:{quote(password, safe='')}@")


async def refusal(coordinator):
    with pytest.raises(CoordinatorUnavailable) as caught:
        await coordinator.register(A)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


async def wakes(coordinator, action):
    await coordinator.view()
    waiting = asyncio.create_task(coordinator.changed(600))
    await action
    await asyncio.wait_for(waiting, PATIENCE)


async def sleeps(coordinator):
    start = time.monotonic()
    await coordinator.changed(0.2)
    return time.monotonic() - start > 0.19


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("", "not http://HOST:PORT"),
        ("one:2379", "not http://HOST:PORT"),
        ("http://one:port", "not http://HOST:PORT"),
        ("http://[::1", "not http://HOST:PORT"),
        ("http://one,", "not http://HOST:PORT"),
        ("http://root:hunter2,x@one", "percent-encode"),
        ("http://root:1/hunter2@one", "percent-encode"),
        ("http://root:1?hunter2@one", "percent-encode"),
        ("http://hunter2@one", "both a user and a password"),
        ("http://root:hunter2@one,http://root:other@two", "two values for password"),
        ("http://one,https://two", "mixes"),
        ("http://one?ca=file", "without https"),
        ("https://one?key=file", "without cert"),
        ("https://one?ca=no-such-file", "the ca file"),
        ("https://one?cert=no-such-file", "the cert or key file"),
        (",".join(["http://one"] * 17), "more than 16"),
    ],
)
def test_a_malformed_setting_is_refused_without_being_quoted(setting, cause):
    with pytest.raises(Misuse, match=cause) as caught:
        EtcdCoordinator(setting, "00", 2)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_namespaces_are_apart(etcd_server, link):
    name = secrets.token_hex(8)
    await link(etcd_server.url, name + "0").register(A)
    assert await link(etcd_server.url, name).view() == View()


class Mutual(EtcdServer):
    """Asks for a client's certificate once `strict` is set."""

    strict = False

    def command(self):
        demands = ["--client-cert-auth", f"--trusted-ca-file={self.certificate}"]
        return super().command() + (demands if self.strict else [])

    def ready(self):
        return self.strict or super().ready()


async def test_tls_checks_the_server_and_shows_a_client_certificate(link):
    with Mutual(tls=True) as server:
        trusting = f"{server.url}?ca={server.certificate}"
        assert "?ca=FILE" in await refusal(link(server.url))
        assert "scheme" in await refusal(link(server.url.replace("https", "http")))
        assert await link(trusting).register(A) == A
        server.kill()
        server.strict = True
        server.start()
        known = link(f"{trusting}&cert={server.certificate}&key={server.folder / 'key.pem'}")

        async def view():
            with contextlib.suppress(CoordinatorUnavailable):
                return await known.view()

        assert (await until(view, "etcd to start")).members == (A,)
        assert "certificates" in await refusal(link(trusting))


async def test_a_password_is_needed_and_a_void_token_is_renewed(link):
    with EtcdServer(password=PASSWORD) as server:
        assert "USER:PASSWORD@" in await refusal(link(server.url))
        assert "correct the user" in await refusal(link(signed(server.url, "hunter2")))
        a = link(signed(server.url))
        assert await a.register(A) == A and await a.campaign()
        server.kill()
        server.start()
        # A token that was never given is refused in the same words as one that has expired.
        a._gateway._token = "expired.1"
        assert await a.register(A) == A
        assert await a.publish(Assignment(1))
        await wakes(a, link(signed(server.url)).register(B))


class Restorable(EtcdServer):
    def restore_from_a_snapshot(self):
        control = program("etcdctl", "etcd")
        save = [
            "--endpoints",
            self.url,
            f"--user=root:{self.password}",
            "snapshot",
            "save",
            "saved",
        ]
        self.run(control, *save)
        self.kill()
        shutil.rmtree(self.folder / "data")
        restorer = shutil.which("etcdutl", path=control.parent) or control  # since etcd 3.5
        self.run(restorer, "snapshot", "restore", "saved", "--data-dir=data")
        self.start()


async def test_a_node_signs_in_again_after_etcd_is_restored_from_a_snapshot(link):
    with Restorable(password=PASSWORD) as server:
        a = link(signed(server.url))
        assert await a.register(A) == A and await a.campaign()
        server.restore_from_a_snapshot()

        async def register():
            with contextlib.suppress(CoordinatorUnavailable):
                return await a.register(A)

        assert await until(register, "the node to sign in again") == A
        assert await a.publish(Assignment(1))
        await wakes(a, link(signed(server.url)).register(B))


class WithoutGateway(EtcdServer):
    def command(self):
        return [*super().command(), "--enable-grpc-gateway=false"]

    def ready(self):
        return run(program("etcdctl", "etcd"), "--endpoints", self.url, "get", "a").returncode == 0


async def test_with_its_json_gateway_off_the_error_names_the_setting(link):
    with WithoutGateway() as server:
        assert "--enable-grpc-gateway=true" in await refusal(link(server.url))
        assert "--enable-grpc-gateway=true" in await refusal(link(signed(server.url)))


async def test_a_password_does_no_harm_where_none_is_asked(etcd_server, link):
    assert await link(signed(etcd_server.url)).register(A) == A


async def test_a_hung_endpoint_and_a_dead_one_are_passed_over(etcd_server, link):
    async with Proxy(etcd_server.port) as first:
        hung = []
        silent = await asyncio.start_server(lambda _, writer: hung.append(writer), "127.0.0.1", 0)
        ports = first.port, silent.sockets[0].getsockname()[1], etcd_server.port
        a = link(",".join(f"http://127.0.0.1:{port}" for port in ports))
        assert await a.register(A) == A and await a.campaign()
        await a.view()
        assert await sleeps(a)
    assert await a.register(A) == A
    assert await a.publish(Assignment(1))
    await wakes(a, link(etcd_server.url).register(B))
    [tried_once] = hung
    tried_once.close()
    silent.close()


async def test_a_join_whose_reply_is_lost_takes_one_worker_id(etcd_server, link, monkeypatch):
    for limit in (
        "_ENDPOINT_SECONDS",
        "_REQUEST_SECONDS",
    ):  # a slow answer must not pass for the lost one
        monkeypatch.setattr(etcd_gateway, limit, PATIENCE)
    async with Proxy(etcd_server.port) as proxy:
        a = link(f"http://127.0.0.1:{proxy.port},{etcd_server.url}")
        proxy.lose_reply(lambda: any(b"kv/txn" in each.sent for each in proxy.links))
        assert await a.register(A) == A
        assert proxy.lost_replies == 1
        assert (await a.view()).members == (A,)


async def test_a_watch_wakes_for_changes_and_not_for_renewals(etcd_server, link):
    a, reader = link(etcd_server.url), link(etcd_server.url)
    await wakes(reader, a.register(A))
    await wakes(reader, a.campaign())
    await reader.view()
    await a.publish(Assignment(1))
    await asyncio.wait_for(reader.changed(600), PATIENCE)  # it came before the watch began
    await a.register(Member("a", "a", wheel=5))
    await a.campaign()
    assert await sleeps(reader)
    await wakes(reader, a.leave())


async def test_it_recovers_from_an_outage_with_its_data_and_without(link):
    with EtcdServer() as server:
        a, b = link(server.url), link(server.url)
        await a.register(A)
        await b.register(B)
        assert await a.campaign() and await a.publish(Assignment(1))
        await a.view()
        assert await sleeps(a)

        server.kill()
        assert server.url in await refusal(a)
        assert await sleeps(a) and await sleeps(a)
        server.start()
        assert await a.register(A) == A
        assert await a.view() == View((A, B), "a", Assignment(1))
        await wakes(a, a.publish(Assignment(2)))

        server.kill()
        shutil.rmtree(server.folder / "data")
        server.start()
        await b.leave()
        assert await a.register(A) == A
        await wakes(a, b.register(B))
        assert await b.campaign()  # at the revision at which the other was elected before
        assert not await a.publish(Assignment(1))
        assert await b.publish(Assignment(1))


async def test_one_elected_by_a_campaign_that_timed_out_can_publish(etcd_server, link, monkeypatch):
    a = link(etcd_server.url)
    await a.register(A)
    call = a._gateway.call

    async def unanswered(*request):
        await call(*request)
        raise CoordinatorUnavailable("no answer in time")

    with monkeypatch.context() as patch, pytest.raises(CoordinatorUnavailable):
        patch.setattr(a._gateway, "call", unanswered)
        await a.campaign()
    assert (await a.view()).controller == "a"  # so no node campaigns again
    assert await a.publish(Assignment(1))
