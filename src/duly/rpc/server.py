"""The gRPC server behind `duly serve --grpc-port`: grpc.aio on the running loop."""

import asyncio
import contextlib
import socket
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from duly.access.tls import Tls
from duly.delivery import Delivery
from duly.engine.app import App, runtime_of
from duly.model.errors import Misuse
from duly.rpc import delivery_pb2, delivery_pb2_grpc
from duly.rpc.bounds import CallCaps
from duly.rpc.relay import Relay
from duly.rpc.service import GrpcAuthenticator, Service

MAX_REQUEST = 16 * 1024 * 1024
MAX_STREAMS = 128
HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 300
_NAME = delivery_pb2.DESCRIPTOR.services_by_name["Delivery"].full_name
_INNER = "127.0.0.1:0"
_FLUSH_SECONDS = 1


class Server:
    """Serves the app's `Delivery`, with reflection and health. Make it on the running loop."""

    def __init__(
        self, app: App, host: str, port: int, no_auth: bool = False, tls: Tls | None = None
    ) -> None:
        if Delivery not in runtime_of(app).features:
            raise Misuse(
                "gRPC serves delayed delivery, which this app lacks; "
                "add duly.delivery.Delivery(app), or leave out --grpc-port"
            )
        self._relay = relay = Relay()
        authenticator = GrpcAuthenticator(app, no_auth, relay)
        self._service = Service(runtime_of(app).features[Delivery], authenticator)
        self._health = _Health()
        self._server = server = grpc.aio.server(options=_options(), interceptors=[CallCaps(relay)])
        delivery_pb2_grpc.add_DeliveryServicer_to_server(self._service, server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server, _own_descriptors())
        if tls:
            pair = tls.key.read_bytes(), tls.certificate.read_bytes()
            relay.inner_port = server.add_secure_port(_INNER, grpc.ssl_server_credentials([pair]))
        else:
            relay.inner_port = server.add_insecure_port(_INNER)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._sock = socket.create_server((host, port), family=family)
        except OSError:
            raise Misuse(
                f"cannot listen on {host} port {port}; stop what listens there, "
                "or choose another port with --grpc-port"
            ) from None
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        spelled = f"[{host}]" if ":" in host else host
        self.address = f"{spelled}:{self._sock.getsockname()[1]}"

    async def serve(self, stop: asyncio.Event, grace: float) -> None:
        """Answer calls until `stop`. Those under way then get `grace`."""
        try:
            await self._health.set(_NAME, health_pb2.HealthCheckResponse.SERVING)
            await self._server.start()
            with contextlib.closing(await self._relay.listen(self._sock)):
                await stop.wait()
            await self._health.enter_graceful_shutdown()
            # A health watch never ends by itself, so only the service's calls get the whole grace.
            closing = asyncio.create_task(self._server.stop(grace))
            await self._service.idle.wait()
            await asyncio.wait([closing], timeout=_FLUSH_SECONDS)
        finally:
            self._sock.close()
            await self._server.stop(None)
            await self._relay.close(_FLUSH_SECONDS)


class _Health(health.aio.HealthServicer):
    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> None:
        """The library remembers every name that is watched, so all unknown ones become one."""
        if request.service not in ("", _NAME):
            request.service = "unknown"
        await super().Watch(request, context)


def _options() -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_REQUEST),
        ("grpc.max_concurrent_streams", MAX_STREAMS),
        ("grpc.server_handshake_timeout_ms", round(HANDSHAKE_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", round(IDLE_SECONDS * 1000)),
        # No compression, or 16 KiB on the wire could take 16 MiB before they are counted.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        # Or the window grows, and a client may send that much on each call before it is counted.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.so_reuseport", 0),  # or a second server could silently take half of the calls
    ]


def _own_descriptors() -> DescriptorPool:
    """Reflection needs no token, and by default describes every proto that the app has imported."""
    pool = DescriptorPool()

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        pool.AddSerializedFile(file.serialized_pb)

    for module in (delivery_pb2, health_pb2, reflection_pb2):
        add(module.DESCRIPTOR)
    return pool
