"""The one gRPC connection that a process has to a server, and the watch over it.

A link is shared by every thread. One that fails is retired: later calls dial again at once,
instead of waiting out gRPC's back-off or writing into a dead socket.
"""

import atexit
import codecs
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import grpc
from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc.kubemq_pb2_grpc import kubemqStub

from . import _wire
from ._forks import protect_children
from .errors import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    KubeMQError,
    TimedOut,
    as_connection_error,
)
from .messages import Limits
from .names import client_id
from .settings import Settings
from .signals import uninterrupted
from .threads import Background

P = ParamSpec("P")
T = TypeVar("T")

_TICK = 0.5

# A forked child leaves its parent's entries alone: freeing them would run gRPC's clean-up on
# the parent's sockets.
_links: dict[tuple[int, Settings], "Link"] = {}


def link_to(settings: Settings) -> "Link":
    key = (os.getpid(), settings)
    return _links.get(key) or _links.setdefault(key, Link(settings))


def redialling(read: Callable[P, T]) -> Callable[P, T]:
    """Repeat a call that changes nothing, once, if it finds that the connection was dropped."""

    @functools.wraps(read)
    def read_or_redial(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return read(*args, **kwargs)
        except (AuthenticationFailed, TimedOut):
            raise
        except ConnectionFailed:
            return read(*args, **kwargs)

    return read_or_redial


class Stream:
    """A long call, which the link cancels if the server stops answering."""

    def __init__(self, link: "Link", call: Any, channel: str = "", watched: bool = True) -> None:
        self.link = link
        #: What it last asked about, to name in an error.
        self.channel = channel
        self.call = call
        self.closed = False
        self.reason: KubeMQError | None = None
        if watched:
            link.watch(self)

    @uninterrupted()
    def close(self, reason: KubeMQError | None = None) -> None:
        """End the call. Any thread may do so."""
        if self.link.pid != os.getpid():
            return
        self.closed = self.closed or reason is None
        self.reason = self.reason or reason or ConnectionFailed("The stream was closed")
        self.call.cancel()
        self.link.forget(self)

    def failure(self, error: Exception) -> KubeMQError:
        """Say why reading from the call raised."""
        self.link.forget(self)
        if self.reason is None:
            self.reason = (
                self.link.translate(error, self.channel)
                if isinstance(error, grpc.RpcError)
                else ConnectionFailed(f"KubeMQ at {self.link.settings.address} ended the stream")
            )
        return self.reason


class Link:
    @uninterrupted()
    def __init__(self, settings: Settings) -> None:
        _adapt_to_green_threads()
        protect_children()
        self.settings = settings
        self.pid = os.getpid()
        # The server keeps metrics for each client ID for good, so all processes share these two.
        self.queues_id = client_id(settings.client_id_prefix, "queues")
        self.pubsub_id = client_id(settings.client_id_prefix, "pubsub")
        self.limits: Limits | None = None
        #: The server's default, until it refuses that.
        self.most_in_a_read = 1024
        #: About how many seconds a small call takes.
        self.round_trip = 0.002
        self.has_queues_info: bool | None = None
        #: A connection to the one node that lists channels, and when to look for it again.
        self.lister: Any = None
        self.unlisted_until = 0.0
        #: The server's clock less our monotonic one, as of its last stamp on a send.
        self.clock_offset: float | None = None
        channel = dial(settings)
        self.stub: Any = kubemqStub(channel)  # type: ignore[no-untyped-call]
        self._queues_info = channel.unary_unary(
            "/kubemq.kubemq/QueuesInfo",
            _wire.QueuesInfoRequest.SerializeToString,
            _wire.QueuesInfoReply.FromString,
        )
        self._lock = threading.Lock()  # guards the two fields below
        self._streams: set[Stream] = set()
        self._keepalive: Background | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str]] | None:
        return (("authorization", self.settings.token()),) if self.settings.has_token else None

    @uninterrupted()
    def call(self, method: Any, request: Any, timeout: float) -> Any:
        try:
            return method(request, timeout=timeout, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self.translate(error, getattr(request, "Channel", "")) from None

    @uninterrupted()
    def attempt(self, method: Any, request: Any, timeout: float) -> Any:
        """Like `call`, but running out of time is no fault, and returns None."""
        try:
            # grpcio 1.80 can report a call that ends at its deadline as a success with no reply.
            return method(request, timeout=timeout, metadata=self.metadata)
        except grpc.RpcError as error:
            if error.code() in _wire.OUT_OF_TIME:
                return None
            raise self.translate(error, getattr(request, "Channel", "")) from None

    def time_round_trip(self, started: float) -> None:
        """Take in how long a call took. One slow call must not move the estimate far."""
        took = min(time.monotonic() - started, 4 * self.round_trip)
        self.round_trip += (took - self.round_trip) / 8

    def list_queues(self, names: str = "") -> Any:
        """Return QueuesInfo's entries, or None if the server does not have the call."""
        if self.has_queues_info is not False:
            request = _wire.QueuesInfoRequest(names=names)
            try:
                reply = self.call(self._queues_info, request, self.settings.connection_timeout)
            except _wire.Unsupported:
                self.has_queues_info = False
            else:
                self.has_queues_info = True
                return reply.info.queues
        return None

    def translate(self, error: grpc.RpcError, channel: str = "") -> KubeMQError:
        translated = _wire.status_error(error, self.settings, channel)
        # With streams open, one slow call is too little to give up on: the watch decides.
        in_doubt = isinstance(translated, TimedOut) and self._streams
        if isinstance(translated, ConnectionFailed) and not in_doubt:
            self._retire()
        return translated

    def watch(self, stream: Stream) -> None:
        with self._lock:
            self._streams.add(stream)
            if self._keepalive:
                return
            self._keepalive = keepalive = Background("keepalive", self._watch, self._give_up)
        keepalive.start()
        atexit.register(keepalive.stop)

    def forget(self, stream: Stream) -> None:
        with self._lock:
            self._streams.discard(stream)

    def _retire(self) -> None:
        key = (self.pid, self.settings)
        if _links.get(key) is self:
            _links.pop(key, None)

    def _watch(self) -> None:
        """Run for as long as there are streams, or until the process exits."""
        keepalive, quiet = self._keepalive, 0.0
        assert keepalive
        while self._has_streams_after_tick(keepalive):
            quiet += _TICK
            # The server answers HTTP/2 keepalive pings on a quiet connection with GOAWAY, so we
            # send it Ping calls instead.
            if quiet >= self.settings.grpc_keepalive_time:
                quiet = 0.0
                if not (self._answers() or self._answers()):
                    self._give_up(self._silence())
        atexit.unregister(keepalive.stop)

    def _has_streams_after_tick(self, keepalive: Background) -> bool:
        keepalive.wait(_TICK)
        with self._lock:
            if keepalive.stopping or not self._streams:
                self._keepalive = None
                return False
            return True

    def _give_up(self, error: Exception) -> None:
        self._retire()
        with self._lock:
            streams = list(self._streams)
        for stream in streams:
            stream.close(as_connection_error(error))

    def _answers(self) -> bool:
        try:
            self.call(self.stub.Ping, pb.Empty(), self.settings.grpc_keepalive_timeout / 2)
        except KubeMQError:
            return False
        return True

    def _silence(self) -> ConnectionFailed:
        return ConnectionFailed(f"KubeMQ at {self.settings.address} stopped answering")


def dial(settings: Settings) -> grpc.Channel:
    options: list[tuple[str, Any]] = [
        ("grpc.max_send_message_length", settings.max_send_size),
        ("grpc.max_receive_message_length", settings.max_receive_size),
        # The default pool would hand a forked child its parent's connection.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.enable_channelz", 0),
        ("grpc.http_proxy", settings.proxy) if settings.proxy else ("grpc.enable_http_proxy", 0),
    ]
    if not settings.tls_enabled:
        return _uncounted(grpc.insecure_channel(settings.address, options))
    if settings.tls_server_name:
        options.append(("grpc.ssl_target_name_override", settings.tls_server_name))
    ca, key, certificate = (
        # gRPC finds no PEM block behind the byte-order mark with which Notepad starts a file.
        Path(path).read_bytes().removeprefix(codecs.BOM_UTF8) if path else None
        for path in (settings.tls_ca_file, settings.tls_key_file, settings.tls_cert_file)
    )
    credentials = grpc.ssl_channel_credentials(ca, key, certificate)
    return _uncounted(grpc.secure_channel(settings.address, credentials, options))


def _uncounted(channel: grpc.Channel) -> grpc.Channel:
    """Keep gRPC from holding a thread for this channel under gevent. It must never be closed.

    While gRPC counts any open channel, that thread waits on a C++ condition variable for credential
    plugins, which we do not use. A forked child that exits would wait for ever to destroy the
    variable, as it inherits the record of a waiter and not the thread.
    """
    cygrpc = sys.modules["grpc._cython.cygrpc"]
    if cygrpc.g_gevent_activated:
        cygrpc.gevent_decrement_channel_count()
    return channel


def _adapt_to_green_threads() -> None:
    eventlet = sys.modules.get("eventlet.patcher")
    if eventlet and any(map(eventlet.is_monkey_patched, ("socket", "thread"))):
        raise ConfigurationError(
            "KubeMQ cannot be used with eventlet, under which gRPC deadlocks. "
            "Use the gevent, threads or prefork pool."
        )
    gevent = sys.modules.get("gevent.monkey")
    if gevent and gevent.is_module_patched("socket"):
        _init_gevent()


@functools.cache
def _init_gevent() -> None:
    from grpc.experimental.gevent import init_gevent

    init_gevent()
