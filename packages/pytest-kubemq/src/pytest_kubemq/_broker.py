"""What every kind of broker offers a test, and the plainest kind: one that is already running."""

import abc
import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from ._real_time import monotonic
from ._settings import COMMUNITY, Settings, checked, seconds
from ._wire import BOOKKEEPING, SERVICE, QueuesInfoRequest, QueuesInfoResponse

# At its default level, gRPC writes to stderr whenever a broker stops with a stream still open.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

_T = TypeVar("_T")
_B = TypeVar("_B", bound="Broker")

# A condition is any callable, and a starting server gives no sign, so both must be asked again.
_RECHECK_SECONDS = 0.02
_CALL_TIMEOUT = 10.0
_LISTING_MILLISECONDS = 500
_MAX_REPORTED_LINES = 40
_FAKE_ONLY = frozenset(
    {"advance", "tasks", "dead_tasks", "waiting", "held", "delayed", "dead_lettered"}
    | {"drop_connections", "stall", "refuse_sends"}
)


class BrokerError(RuntimeError):
    """A broker could not be started or reached."""


class Series(NamedTuple):
    """The labels that a server's metrics have in common for one use of one channel."""

    client_id: str
    channel: str
    #: The pattern and the side, such as ``queues/send`` or ``events_store/receive``.
    kind: str


class TaskTime(Protocol):
    """What a broker needs of the Celery fixtures, which keep the time by which tasks wait."""

    def advance(self, seconds: float) -> None:
        """Move on, and run each task that falls due."""

    def translate(self, task_id: str, eta: float) -> float | None:
        """When a task with this ETA is due on the broker's clock, if this process sent it."""

    def report(self) -> str:
        """What has been sent and run so far."""


class Broker(abc.ABC):
    """A KubeMQ broker under test. As a context manager it starts and stops."""

    #: Whether other tests may be using it.
    _is_shared = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        #: Set while a Celery fixture's app is pointed at this broker.
        self._timeline: TaskTime | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _FAKE_ONLY:
                raise AttributeError(
                    f"only the fake broker has {name}(); to skip this test on a real server, "
                    'mark it with @pytest.mark.kubemq(only="fake")'
                )
            return object.__getattribute__(self, name)

    @abc.abstractmethod
    def start(self) -> None:
        """Start the broker unless it is running, and return once it answers."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Stop the broker if it is running."""

    @property
    @abc.abstractmethod
    def address(self) -> str:
        """``HOST:PORT`` of the gRPC interface."""

    @property
    def url(self) -> str:
        """The address as a Celery or Kombu URL. It carries no token."""
        scheme = "kubemq+tls" if self._settings.tls_cert_file else "kubemq"
        return f"{scheme}://{self.address}"

    @property
    def profile(self) -> str:
        """``community``, or ``current`` for a cluster that has no QueuesInfo."""
        return self._settings.profile

    @property
    def _direct_address(self) -> str:
        """Where the kit's own calls go: to the server itself, if a proxy stands in front of it."""
        return self.address

    def __enter__(self: _B) -> _B:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def channels(self) -> list[str]:
        """The sorted names of the queue channels.

        A real server drops any of the characters ``_QUES.`` from both ends of each name.
        """
        return sorted(self._waiting_by_channel())

    def wait_for(self, condition: Callable[[], _T | None], timeout: float = 10.0) -> _T:
        """Call `condition` until it gives a true value, and return that.

        After `timeout` seconds, raise an AssertionError that shows what the broker holds.
        """
        __tracebackhide__ = True
        if not callable(condition):
            raise TypeError(f"condition must be a function with no arguments, not {condition!r}")
        timeout = checked("timeout", timeout, seconds)
        deadline = monotonic() + timeout
        while not (value := condition()):
            if monotonic() >= deadline:
                raise AssertionError(
                    f"the condition was still {value!r} after {timeout:g} s\n{self._report()}"
                )
            time.sleep(_RECHECK_SECONDS)
        return value

    def _report(self) -> str:
        try:
            lines = self._contents()
        except BrokerError as error:
            return str(error)
        if (excess := len(lines) - _MAX_REPORTED_LINES) > 0:
            lines[_MAX_REPORTED_LINES:] = [f"and {excess} more lines"]
        return "\n  ".join([f"The broker at {self.address} holds:", *(lines or ["no messages"])])

    def _contents(self) -> list[str]:
        return [
            f"{name}: {depth} waiting or held, pads included"
            for name, depth in self._waiting_by_channel().items()
            if depth and not BOOKKEEPING.match(name)
        ]

    def _waiting_by_channel(self) -> dict[str, int]:
        """How many messages each queue channel has."""
        try:
            return {queue.Name: queue.Waiting for queue in self._queues()}
        except BrokerError:
            if self.profile == COMMUNITY:
                raise
        # The current server has no QueuesInfo. One of its nodes lists channels, and each call
        # makes a new connection, which may reach that one.
        request = pb.Request(
            RequestID=uuid.uuid4().hex,
            RequestTypeData=pb.Request.Query,
            ClientID="pytest-kubemq",
            Channel="kubemq.cluster.internal.requests",
            Metadata="list-channels",
            Timeout=_LISTING_MILLISECONDS,
            Tags={"channel_type": "queues", "client_id": "pytest-kubemq"},
        )
        problem, deadline = "", monotonic() + _CALL_TIMEOUT
        while monotonic() < deadline:
            try:
                reply = pb.Response.FromString(
                    self._call("SendRequest", request.SerializeToString())
                )
            except BrokerError as error:
                problem = str(error)
            else:
                if not (problem := reply.Error):
                    listed = json.loads(reply.Body) or []
                    return {each["name"]: each["outgoing"].get("waiting", 0) for each in listed}
            time.sleep(_RECHECK_SECONDS)
        raise BrokerError(f"no node of KubeMQ at {self.address} listed its channels: {problem}")

    def _queues(self) -> list[Any]:
        reply = self._call("QueuesInfo", QueuesInfoRequest().SerializeToString())
        return list(QueuesInfoResponse.FromString(reply).Info.Queues)

    def _await_ping(self, timeout: float, check: Callable[[], None] = lambda: None) -> None:
        """Return once Ping answers. `check` raises if waiting has become pointless."""
        deadline = monotonic() + timeout
        while True:
            check()
            try:
                self._call("Ping", b"")
                return
            except BrokerError:
                if monotonic() >= deadline:
                    raise
            time.sleep(_RECHECK_SECONDS)

    def _call(self, method: str, request: bytes) -> bytes:
        # A pool of its own keeps failed attempts from putting the test's clients into backoff.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        options.append(("grpc.enable_http_proxy", 0))
        if authority := self._settings.tls_ca_file or self._settings.tls_cert_file:
            credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes())
            channel = grpc.secure_channel(self._direct_address, credentials, options)
        else:
            channel = grpc.insecure_channel(self._direct_address, options)
        with channel:
            try:
                call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
                return cast(bytes, call(request, timeout=_CALL_TIMEOUT))
            except grpc.RpcError as error:
                raise BrokerError(
                    f"KubeMQ at {self.address} did not answer {method}: {error.details()}"
                ) from None


class RunningKubeMQ(Broker):
    """A server that someone else starts and stops."""

    def __init__(self, address: str, profile: str = COMMUNITY) -> None:
        super().__init__(Settings.read({"profile": profile}))
        self._address = address

    @property
    def address(self) -> str:
        return self._address

    def start(self) -> None:
        self._call("Ping", b"")

    def stop(self) -> None:
        """Leave the server running: it is not ours."""
