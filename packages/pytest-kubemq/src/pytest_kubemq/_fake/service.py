"""The gRPC methods: tokens, faults, locking, and the way each method reports a refusal."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from .._real_time import wall_ns
from .._settings import CURRENT, Settings
from .._wire import SERVICE, QueuesInfoRequest
from . import admin, errors
from .call import Call
from .clock import SECOND, Clock
from .cluster import MANAGEMENT_CHANNEL, Cluster
from .downstream import Downstream
from .errors import Refusal
from .events import Events
from .queues import Queues, new_id
from .unary import UnaryReaders

_VERSION = "v2.4.0"  # Of the community server that the fake is compared with.

Context = grpc.ServicerContext


class Service:
    """One store and the methods that serve it. It outlives a restart that keeps the data."""

    def __init__(
        self, clock: Clock, settings: Settings, on_send: Callable[[pb.QueueMessage], None]
    ) -> None:
        self._lock = clock.lock
        self._on_send = on_send
        self._settings = settings
        self.queues = Queues(clock, settings, self._is_full)
        self.events = Events(clock, settings, self._is_full)
        self._readers = UnaryReaders(self.queues)
        self._management = admin.Management(self.queues, self.events)
        self.cluster = Cluster() if settings.profile == CURRENT else None
        self._calls: set[Call] = set()
        self._running = False
        self._started = 0
        self.host = ""
        self._stalls = 0
        self.sends_to_refuse = 0
        self.channel_to_refuse: str | None = None
        # What may be a Celery task, by MessageID. Decoding waits until a test asks.
        self.envelopes: dict[str, pb.QueueMessage] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        """gRPC answers UNIMPLEMENTED for any method that is not listed here."""
        unary, streaming = (
            grpc.unary_unary_rpc_method_handler,
            grpc.stream_stream_rpc_method_handler,
        )
        methods: dict[str, tuple[Any, Any, Any]] = {
            "Ping": (unary, self._ping, pb.Empty),
            "QueuesInfo": (unary, self._unary(self._queues_info), QueuesInfoRequest),
            "SendQueueMessage": (unary, self._unary(self._send), pb.QueueMessage),
            "SendQueueMessagesBatch": (
                unary,
                self._unary(self._send_batch, grpc.StatusCode.UNKNOWN),
                pb.QueueMessagesBatchRequest,
            ),
            "ReceiveQueueMessages": (
                unary,
                self._unary(self._readers.receive),
                pb.ReceiveQueueMessagesRequest,
            ),
            "AckAllQueueMessages": (
                unary,
                self._unary(self._readers.purge),
                pb.AckAllQueueMessagesRequest,
            ),
            "SendEvent": (unary, self._unary(self._send_event), pb.Event),
            "SendRequest": (unary, self._send_request, pb.Request),
            "QueuesUpstream": (streaming, self._upstream, pb.QueuesUpstreamRequest),
            "QueuesDownstream": (streaming, self._downstream, pb.QueuesDownstreamRequest),
            "SendEventsStream": (streaming, self._send_events, pb.Event),
            "SubscribeToEvents": (
                grpc.unary_stream_rpc_method_handler,
                self._subscribe,
                pb.Subscribe,
            ),
        }
        if self.cluster:
            del methods["QueuesInfo"]
        handlers = {
            name: shape(method, request.FromString, lambda reply: reply.SerializeToString())
            for name, (shape, method, request) in methods.items()
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def start(self) -> None:
        with self._lock:
            # A real server takes over a second to start, so no two starts share a time.
            self._running, self._started = True, max(wall_ns() // SECOND, self._started + 1)
            self.host = socket.gethostname()
            self.queues.clients.begin_run(self.host)
            self.queues.delays.reload()
            self.queues.metrics.series.clear()
            for message in self.queues.delays.messages():
                self.queues.metrics.sent("queues", message.Channel)

    def stop(self) -> None:
        """End every wait, so that the threads of all calls finish."""
        with self._lock:
            if self._running:
                self.queues.clients.delete(self.queues.clients.own)
            self._running = False
            for call in self._calls:
                call.aborted = True
                call.wake()

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        with self._lock:
            self._stalls += 1
        try:
            yield
        finally:
            with self._lock:
                self._stalls -= 1
                for call in self._calls:
                    call.wake()

    def _is_full(self) -> bool:
        """The server's line of delayed messages is a channel too."""
        channels = len(self.queues.channels) + len(self.events.logs) + 1
        return 0 < self._settings.max_queues <= channels

    @contextlib.contextmanager
    def _call(
        self,
        context: Context,
        refusal_code: grpc.StatusCode = grpc.StatusCode.INTERNAL,
        *,
        public: bool = False,
    ) -> Iterator[Call]:
        """Admit a call, tell it when its client goes, and turn a Refusal into a status."""
        token = None if public else self._settings.token
        if token and dict(context.invocation_metadata()).get("authorization") != token:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, errors.BAD_TOKEN)
        if self.cluster:
            self.cluster.node_of(context.peer())
        call = Call(self._lock)

        def cancel() -> None:
            with self._lock:
                call.cancelled = True
                call.wake()

        if not context.add_callback(cancel):
            call.cancelled = True
        with self._lock:
            call.aborted = not self._running
            self._calls.add(call)
        try:
            yield call
        except Refusal as refusal:
            context.abort(refusal_code, str(refusal))
        finally:
            with self._lock:
                self._calls.remove(call)

    @contextlib.contextmanager
    def _step(self, call: Call) -> Iterator[None]:
        """Hold the lock for one request. A stall holds up both the request and its reply."""
        with self._lock:
            call.wait(lambda: not self._stalls)
            if call.aborted:
                raise Refusal(errors.SHUTTING_DOWN)
            yield
            call.wait(lambda: not self._stalls)

    def _unary(self, method: Any, refusal_code: grpc.StatusCode = grpc.StatusCode.INTERNAL) -> Any:
        def serve(request: Any, context: Context) -> Any:
            with self._call(context, refusal_code) as call, self._step(call):
                return method(request, call)

        return serve

    def _ping(self, request: pb.Empty, context: Context) -> pb.PingResult:
        # KubeMQ's SDKs send no token with a Ping.
        with self._call(context, public=True) as call, self._step(call):
            reply = pb.PingResult(
                Host=self.host,
                Version=_VERSION,
                ServerStartTime=self._started,
                ServerUpTimeSeconds=max(self.queues.clock.now() // SECOND - self._started, 0),
            )
        if self.cluster:
            self.cluster.sign(reply, context.peer())
        return reply

    def _queues_info(self, request: Any, call: Call) -> Any:
        return admin.queues_info(self.queues, request)

    def _send(self, message: pb.QueueMessage, call: Call) -> pb.SendQueueMessageResult:
        self.queues.metrics.sent("queues", message.Channel, message.ClientID)
        if self.sends_to_refuse and self.channel_to_refuse in (None, message.Channel):
            self.sends_to_refuse -= 1
            return pb.SendQueueMessageResult(
                MessageID=message.MessageID or new_id(), IsError=True, Error=errors.SEND_FAILED
            )
        self._on_send(message)
        result = self.queues.send(message)
        if not result.IsError and b'"properties"' in message.Body:
            self.envelopes.setdefault(message.MessageID, message)
        return result

    def _send_batch(
        self, request: pb.QueueMessagesBatchRequest, call: Call
    ) -> pb.QueueMessagesBatchResponse:
        if not request.Messages:
            raise Refusal(errors.EMPTY_BATCH)
        self.queues.metrics.sent("queues", request.Messages[0].Channel)
        results = [self._send(message, call) for message in request.Messages]
        # Only the store's errors count here. The numbered ones come from validation.
        failed = any(result.IsError and not result.Error.startswith("Error ") for result in results)
        return pb.QueueMessagesBatchResponse(
            BatchID=request.BatchID or new_id(), Results=results, HaveErrors=failed
        )

    def _send_event(self, event: pb.Event, call: Call) -> pb.Result:
        pattern = "events_store" if event.Store else "events"
        self.queues.metrics.sent(pattern, event.Channel, event.ClientID)
        return self.events.publish(event)

    def _send_request(self, request: pb.Request, context: Context) -> pb.Response:
        with self._call(context) as call:
            if request.Channel != MANAGEMENT_CHANNEL:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "the fake has no Commands or Queries")
            with self._step(call):
                self.queues.metrics.sent("queries", request.Channel, request.ClientID)
                if self.cluster:
                    if self.cluster.answers(request, context.peer()):
                        return self.cluster.refusal(request) or self._management.handle(request)
                elif self._settings.channel_management:
                    return self._management.handle(request)
                # Otherwise this is an ordinary query that nobody answers.
                call.wait(lambda: call.cancelled, request.Timeout / 1000)
                raise Refusal(errors.REQUEST_TIMEOUT)

    def _upstream(
        self, requests: Iterable[pb.QueuesUpstreamRequest], context: Context
    ) -> Iterator[pb.QueuesUpstreamResponse]:
        with self._call(context) as call:
            for request in requests:
                reply = pb.QueuesUpstreamResponse(RefRequestID=request.RequestID)
                with self._step(call):
                    reply.Results.extend(self._send(message, call) for message in request.Messages)
                if not request.Messages:
                    reply.IsError, reply.Error = True, errors.EMPTY_UPSTREAM
                yield reply
            self._outlast_half_close(call)

    def _downstream(
        self, requests: Iterable[pb.QueuesDownstreamRequest], context: Context
    ) -> Iterator[pb.QueuesDownstreamResponse]:
        with self._call(context) as call:
            stream = Downstream(self.queues, call)
            try:
                for request in requests:
                    with self._step(call):
                        reply = stream.handle(request)
                    if reply is not None:
                        yield reply
                self._outlast_half_close(call)
            finally:
                with self._lock:
                    stream.close()

    def _outlast_half_close(self, call: Call) -> None:
        with self._lock:
            call.wait(lambda: call.cancelled)

    def _send_events(self, events: Iterable[pb.Event], context: Context) -> Iterator[pb.Result]:
        with self._call(context) as call:
            for event in events:
                with self._step(call):
                    try:
                        result = self._send_event(event, call)
                    except Refusal as refusal:
                        result = pb.Result(EventID=event.EventID, Error=str(refusal))
                if event.Store or not result.Sent:
                    yield result

    def _subscribe(self, request: pb.Subscribe, context: Context) -> Iterator[pb.EventReceive]:
        inbox: deque[pb.EventReceive] = deque()
        stored = request.SubscribeTypeData == pb.Subscribe.EventsStore
        pattern, metrics = "events_store" if stored else "events", self.queues.metrics
        if self.cluster:
            self.cluster.localize(request, context.peer())
        with self._call(context) as call:

            def deliver(event: pb.EventReceive) -> None:
                metrics.received(pattern, event.Channel, request.ClientID)
                inbox.append(event)
                call.wake()

            subscription = contextlib.ExitStack()
            try:
                with self._step(call):
                    if stored and request.ClientID:
                        self.queues.take_over(request.ClientID)
                    subscription.enter_context(self.events.subscribe(request, deliver))
                    metrics.received(pattern, request.Channel)
                while True:
                    with self._step(call):
                        call.wait(lambda: inbox or call.cancelled)
                    if call.ended:
                        return
                    while inbox and not self._stalls:
                        yield inbox.popleft()
            finally:
                with self._lock:
                    subscription.close()
