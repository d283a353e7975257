"""A gRPC proxy that gives a real community server the differences of the "current" profile.

The server itself enforces the profile's limits on sizes and counts. The proxy adds the nodes and
channel listing, hides QueuesInfo, and passes every other call on as it is, with its deadline.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from .._broker import BrokerError
from . import errors
from .admin import listed
from .cluster import LIST_CHANNELS, MANAGEMENT_CHANNEL, Cluster
from .threads import CallThreads

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
]
_TWO_WAY = {"QueuesDownstream", "QueuesUpstream", "SendEventsStream", "StreamQueueMessage"}
_SUBSCRIPTIONS = {"SubscribeToEvents", "SubscribeToRequests"}
# gRPC shows a call with no deadline as one with centuries to go, which it cannot send on.
_LONGEST_TIMEOUT = 365 * 86400.0

Context = grpc.ServicerContext


class Front(grpc.GenericRpcHandler):
    """Serves `address` until `close`. `depths` gives the channels of a kind, and what waits."""

    def __init__(
        self,
        address: str,
        server_address: str,
        cluster: Cluster,
        depths: Callable[[str], Mapping[str, int]],
    ) -> None:
        self._cluster = cluster
        self._depths = depths
        self._threads = CallThreads()
        self._server = grpc.server(self._threads, [self], options=_OPTIONS)  # type: ignore[arg-type]
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise BrokerError(
                f"the proxy cannot listen on {address}: address already in use"
            ) from None
        self._channel: Any = grpc.insecure_channel(server_address, _OPTIONS)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()
        self._channel.close()
        self._threads.shutdown()

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        path = handler_call_details.method
        name = path.rpartition("/")[2]
        if name == "QueuesInfo":
            return None
        if name in _TWO_WAY:
            return grpc.stream_stream_rpc_method_handler(lambda *call: self._two_way(path, *call))
        if name in _SUBSCRIPTIONS:
            return grpc.unary_stream_rpc_method_handler(lambda *call: self._subscribe(path, *call))
        method = {"Ping": self._ping, "SendRequest": self._request}.get(name, self._unary)
        return grpc.unary_unary_rpc_method_handler(lambda *call: method(path, *call))

    @contextlib.contextmanager
    def _passed_on(self, method: Any, request: object, context: Context) -> Iterator[Any]:
        """Make the same call on the server. Whichever of the two calls ends first ends both."""
        self._cluster.node_of(context.peer())
        call = method(request, timeout=min(context.time_remaining(), _LONGEST_TIMEOUT))
        if not context.add_callback(call.cancel):
            call.cancel()
        try:
            yield call
        except (grpc.RpcError, grpc.FutureCancelledError):
            cut = call.code() is grpc.StatusCode.CANCELLED
            context.abort(grpc.StatusCode.UNAVAILABLE if cut else call.code(), call.details())

    def _unary(self, path: str, data: bytes, context: Context) -> bytes:
        with self._passed_on(self._channel.unary_unary(path).future, data, context) as call:
            return bytes(call.result())

    def _two_way(self, path: str, requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
        def until_cancelled() -> Iterator[bytes]:
            with contextlib.suppress(grpc.RpcError):
                yield from requests

        with self._passed_on(self._channel.stream_stream(path), until_cancelled(), context) as call:
            yield from call

    def _subscribe(self, path: str, data: bytes, context: Context) -> Iterator[bytes]:
        request = pb.Subscribe.FromString(data)
        self._cluster.localize(request, context.peer())
        method = self._channel.unary_stream(path)
        with self._passed_on(method, request.SerializeToString(), context) as call:
            yield from call

    def _ping(self, path: str, data: bytes, context: Context) -> bytes:
        reply = pb.PingResult.FromString(self._unary(path, data, context))
        self._cluster.sign(reply, context.peer())
        return bytes(reply.SerializeToString())

    def _request(self, path: str, data: bytes, context: Context) -> bytes:
        request = pb.Request.FromString(data)
        if request.Channel != MANAGEMENT_CHANNEL:
            return self._unary(path, data, context)
        if not self._cluster.answers(request, context.peer()):
            ended = threading.Event()
            if context.add_callback(ended.set):
                ended.wait(request.Timeout / 1000)
            context.abort(grpc.StatusCode.INTERNAL, errors.REQUEST_TIMEOUT)
        reply = self._cluster.refusal(request) or self._manage(request)
        return bytes(reply.SerializeToString())

    def _manage(self, request: pb.Request) -> pb.Response:
        if request.Metadata != LIST_CHANNELS:
            refusal = "the server behind this proxy cannot create or delete a channel"
            return pb.Response(RequestID=request.RequestID, Error=refusal)
        kind, search = request.Tags.get("channel_type", ""), request.Tags.get("channel_search", "")
        found = [
            listed(kind, name, False, waiting=waiting)
            for name, waiting in sorted(self._depths(kind).items())
            if search in name
        ]
        body = json.dumps(found).encode()
        return pb.Response(RequestID=request.RequestID, Executed=True, Body=body)
