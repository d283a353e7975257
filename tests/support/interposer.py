"""A gRPC proxy on loopback that names each call of its clients, and can spoil one of them."""

import contextlib
import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
from kubemq.grpc import kubemq_pb2 as pb

REFUSAL = "refusal"
#: The call gets no answer. The server carries it out once the client has given up.
HANG = "hang"
LOST_REPLY = "lost reply"
#: Before the call arrives, all of the client's streams end, and it never connects again.
DEATH = "death"
FAULTS = (REFUSAL, HANG, LOST_REPLY, DEATH)
#: The call is never passed on, as if its sender had been suspended just before.
FREEZE = "freeze"

_REFUSED = "Error 130: refused on purpose"
_REQUESTS = {
    "SendQueueMessage": pb.QueueMessage,
    "SendQueueMessagesBatch": pb.QueueMessagesBatchRequest,
    "ReceiveQueueMessages": pb.ReceiveQueueMessagesRequest,
    "SendEvent": pb.Event,
    "SubscribeToEvents": pb.Subscribe,
}
_ROLES = re.compile(r"kombu\.(registry\.checkpoint|\w+)")
_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def _role(channel):
    own = _ROLES.match(channel)
    return own[1] if own else "queue"


class Interposer(grpc.GenericRpcHandler):
    """A step is a call's name and its number among the calls of that name since `arm`."""

    def __init__(self, address):
        self.steps = []
        self.struck = threading.Event()
        #: Set this to let a call that hangs go on, if its client has not given up by then.
        self.overdue = threading.Event()
        self.dead = False
        self._target = self._fault = self._counts = None
        self._lock = threading.Lock()
        self._calls = set()
        self._address = address
        self._channels = {}
        self._threads = ThreadPoolExecutor(1000)
        self._server = grpc.server(self._threads, [self], options=_UNLIMITED)
        self.url = f"kubemq://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self.overdue.set()
        self._server.stop(None).wait()
        self._threads.shutdown()
        for channel in self._channels.values():
            channel.close()

    def arm(self, step=None, fault=None):
        self._target, self._fault, self._counts = step, fault, Counter()

    def disarm(self):
        self._counts = None

    def kill(self):
        with self._lock:
            self.dead = True
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def service(self, details):
        path = details.method
        if path.endswith("SendEventsStream"):
            return grpc.stream_stream_rpc_method_handler(lambda *a: self._signals(path, *a))
        if path.endswith("SubscribeToEvents"):
            return grpc.unary_stream_rpc_method_handler(lambda *a: self._subscribe(path, *a))
        return grpc.unary_unary_rpc_method_handler(lambda *a: self._unary(path, *a))

    def _channel(self, context):
        """Each client connection has its own to the server, and so its own node of a cluster."""
        with self._lock:
            if (peer := context.peer()) not in self._channels:
                self._channels[peer] = grpc.insecure_channel(self._address, _UNLIMITED)
            return self._channels[peer]

    def _fault_at(self, name):
        with self._lock:
            if (counts := self._counts) is None:
                return None
            counts[name] += 1
            self.steps.append((name, counts[name]))
            if self.steps[-1] != self._target:
                return None
        if self._fault == DEATH:
            self.kill()
        self.struck.set()
        return self._fault

    def _before(self, path, data, context):
        name = path.rpartition("/")[2]
        if name in _REQUESTS:
            request = _REQUESTS[name].FromString(data)
            if name == "ReceiveQueueMessages":
                name = "Peek" if request.IsPeak else "Take"
            if name == "SendQueueMessagesBatch":
                name, request = "SendQueueMessage", request.Messages[0]
            if name == "SendQueueMessage":
                name = "Pad" if request.Metadata == "kombu-filler/1" else "Send"
            name += f" {_role(request.Channel)}"
        fault = self._fault_at(name)
        if fault == REFUSAL:
            context.abort(grpc.StatusCode.INTERNAL, _REFUSED)
        if fault in (HANG, FREEZE):
            context.add_callback(self.overdue.set) or self.overdue.set()
            self.overdue.wait()
        if fault == FREEZE:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the process is gone")
        return fault

    @contextlib.contextmanager
    def _upstream(self, start, context, linked=True):
        with self._lock:
            if self.dead:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the process is dead")
            self._calls.add(call := start())
        try:
            if linked and not context.add_callback(call.cancel):
                call.cancel()
            yield call
        except (grpc.RpcError, grpc.FutureCancelledError):
            call.cancel()  # The error may be of the client's side.
            cut = call.code() is grpc.StatusCode.CANCELLED
            context.abort(grpc.StatusCode.UNAVAILABLE if cut else call.code(), call.details())
        finally:
            call.cancel()
            with self._lock:
                self._calls.discard(call)

    def _unary(self, path, data, context):
        fault = self._before(path, data, context)
        method = self._channel(context).unary_unary(path)
        with self._upstream(lambda: method.future(data), context, fault != HANG) as call:
            reply = call.result()
        if fault == LOST_REPLY:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
        return reply

    def _subscribe(self, path, data, context):
        fault = self._before(path, data, context)
        method = self._channel(context).unary_stream(path)
        with self._upstream(lambda: method(data), context) as call:
            for event in call:
                if fault == LOST_REPLY:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
                yield event

    def _signals(self, path, requests, context):
        """A signal has no reply. One that hangs holds up those behind it, as on a real stream."""

        def passed_on():
            with contextlib.suppress(grpc.RpcError):
                for data in requests:
                    kind = json.loads(pb.Event.FromString(data).Metadata)[2]
                    fault = self._fault_at(f"Signal {kind}")
                    if fault == HANG:
                        context.add_callback(self.overdue.set)
                        self.overdue.wait()
                    if fault == REFUSAL:
                        context.cancel()
                    if fault in (None, HANG):
                        yield data

        method = self._channel(context).stream_stream(path)
        with self._upstream(lambda: method(passed_on()), context) as call:
            yield from call
