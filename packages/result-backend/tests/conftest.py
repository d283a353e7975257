import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from celery import Celery, signals, states
from celery.app.task import Context
from kubemq.grpc import kubemq_pb2 as pb

from kubemq_celery_backend._format.packs import place_of
from kubemq_celery_backend._store import log
from kubemq_celery_common.client import Client
from kubemq_celery_common.reading import is_pad
from kubemq_celery_common.settings import Settings


@pytest.fixture
def layout():
    return "auto"


@pytest.fixture
def make_app(kubemq_url, kubemq_prefix, layout):
    """Make apps that share results but no cache, as separate processes would."""
    apps = []

    def make(options=(), url=kubemq_url, broker="memory://", **config):
        app = Celery("tests", broker=broker, backend=url, set_as_current=False)
        options = {"result_channel_prefix": kubemq_prefix, "result_layout": layout, **dict(options)}
        app.conf.update(
            result_backend_transport_options=options,
            task_default_queue=f"{kubemq_prefix}queue",
            **config,
        )
        apps.append(app)
        return app

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def writer(make_app):
    return make_app().backend


MAKES_AN_APP = """
import os, sys, celery

app = celery.Celery(broker="memory://", backend=sys.argv[1])
options = app.conf.result_backend_transport_options = {"result_channel_prefix": sys.argv[2]}
"""


@pytest.fixture
def start_program(kubemq_url, kubemq_prefix):
    """Start Python on source that finds an `app`, and its backend's `options` still to be read.

    Forks belong in such a program. This process runs gRPC servers, which can abort its children.
    """

    def start(source, url=kubemq_url):
        command = [sys.executable, "-c", MAKES_AN_APP + source, url, kubemq_prefix]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        program = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(program.kill)
        return program

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def ids(kubemq_prefix):
    """Take task IDs that all belong to shard 0."""
    stream = (f"t{n}" for n in itertools.count() if place_of(f"{kubemq_prefix}t{n}").shard == 0)
    return lambda count: list(itertools.islice(stream, count))


@pytest.fixture
def shard_channel(writer):
    """Name a channel of shard 0."""
    return lambda role, generation=0: writer._settings.store_channel(role, 0, generation)


@pytest.fixture
def hide_packs(client, shard_channel):
    """Take records out of the index by their places, and return them."""

    def hide(places):
        taken = client.take(shard_channel("index"), 100)
        records = [each for each in taken if not is_pad(each)]
        hidden = [records[each] for each in places]
        client.send_batch(each for each in records if each not in hidden)
        return hidden

    return hide


@pytest.fixture
def eager_packing(monkeypatch):
    """A writer packs a shard after each 8 of its writes, and first after the 8th."""
    monkeypatch.setattr(log, "PACK_ENTRIES", 8)
    monkeypatch.setattr(log, "random", SimpleNamespace(random=float))


@pytest.fixture
def store():
    """Have each task succeed with its own ID as the result, and return the IDs."""

    def store(backend, ids):
        for task_id in ids:
            backend.mark_as_done(task_id, task_id)
        return ids

    return store


@pytest.fixture
def stored():
    """Return the results of those of the tasks that have one."""

    def stored(app, ids):
        bodies = app.backend.mget(map(app.backend.get_key_for_task, ids))
        return [app.backend.decode_result(body)["result"] for body in bodies if body]

    return stored


@pytest.fixture
def client(kubemq_url):
    return Client(Settings.read(kubemq_url, {}))


@pytest.fixture
def channels(kubemq_broker, kubemq_prefix):
    """List the test's channels."""
    return lambda: [name for name in kubemq_broker.channels() if kubemq_prefix in name]


@pytest.fixture
def own_channels(channels):
    """List the test's channels, apart from those of the shared log."""
    return lambda: [name for name in channels() if "_log_" not in name]


@pytest.fixture
def bodies():
    """The argument of each chord body that is published."""
    sent = []

    def note(body, **_):
        sent.append(body[0][0])

    signals.before_task_publish.connect(note, sender="body")
    yield sent
    signals.before_task_publish.disconnect(note, sender="body")


@pytest.fixture
def report():
    """Have a chord's member succeed, as a worker would."""

    def report(app, number, result, group="g"):
        body = app.signature("body", task_id=f"{group}-body")
        request = Context(id=f"{group}{number}", group=group, group_index=number, chord=body)
        app.backend.on_chord_part_return(request, states.SUCCESS, result)

    return report


@pytest.fixture
def start_waiting(pool):
    """Start a call such as get() on a thread, and return once it has waited for a while."""

    def start(wait, **options):
        waiting = threading.Event()
        options.update(timeout=60, interval=0.2, on_interval=lambda *_: waiting.set())
        future = pool.submit(wait, **options)
        assert waiting.wait(30), future.result(0)
        return future

    return start


@pytest.fixture
def restart(kubemq_broker):
    if not hasattr(kubemq_broker, "restart"):
        pytest.skip("this server is not ours to restart")
    return kubemq_broker.restart


@pytest.fixture
def pool():
    executor = ThreadPoolExecutor(32)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def together(pool):
    """Call a function on each item, all at the same moment, and return the results."""

    def run(function, items):
        items = list(items)
        start = threading.Barrier(len(items))
        return list(pool.map(lambda item: (start.wait(), function(item))[1], items))

    return run


class Relay(grpc.GenericRpcHandler):
    """Stands between a client and the server, so that a test can delay, fail or drop its calls.

    `on_call(name, request, forward)` serves each call that has one reply, and returns that. The
    names are send, peek, take and event. To fail a call, raise `Relay.Cut`.
    """

    class Cut(Exception):
        def __init__(self, code=grpc.StatusCode.UNAVAILABLE):
            self.code = code

    def __init__(self, address):
        self.on_call = lambda name, request, forward: forward()
        sizes = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        self._upstream = grpc.insecure_channel(address, sizes)
        self._server = grpc.server(ThreadPoolExecutor(16), [self], options=sizes)
        self.url = f"kubemq://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def fail_call(self, number, calls, *, carried_out, only_once=False):
        """Cut the call of that number, and all later ones. Note each call's name in `calls`."""

        def serve(name, request, forward):
            calls.append(name)
            mine = len(calls)
            if mine < number or (only_once and mine > number):
                return forward()
            if carried_out and mine == number:
                forward()
            raise self.Cut

        self.on_call = serve

    def close(self):
        self._server.stop(None).wait()
        self._upstream.close()

    def service(self, details):
        path = details.method
        if path.endswith("SubscribeToEvents"):
            return grpc.stream_stream_rpc_method_handler(lambda *call: self._stream(path, *call))
        return grpc.unary_unary_rpc_method_handler(lambda *call: self._unary(path, *call))

    def _stream(self, path, requests, context):
        call = self._upstream.stream_stream(path)(requests)
        context.add_callback(call.cancel)
        try:
            yield from call
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())

    def _unary(self, path, body, context):
        def forward():
            return self._upstream.unary_unary(path)(body, timeout=context.time_remaining())

        try:
            return self.on_call(*self._describe(path.rpartition("/")[2], body), forward)
        except self.Cut as cut:
            context.abort(cut.code, "cut by the test")
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())

    @staticmethod
    def _describe(method, body):
        match method:
            case "SendQueueMessage":
                return "send", pb.QueueMessage.FromString(body)
            case "SendQueueMessagesBatch":
                return "send", pb.QueueMessagesBatchRequest.FromString(body).Messages[0]
            case "ReceiveQueueMessages":
                request = pb.ReceiveQueueMessagesRequest.FromString(body)
                return "peek" if request.IsPeak else "take", request
            case "SendEvent":
                return "event", pb.Event.FromString(body)
        return method, None


@pytest.fixture
def relay(kubemq_address):
    relay = Relay(kubemq_address)
    yield relay
    relay.close()


class Stall:
    """Holds up a relay's next removal from a channel until `resume` is set."""

    def __init__(self, relay, channel, then_die):
        self.reached, self.resume = threading.Event(), threading.Event()
        self._relay, self._channel, self._then_die = relay, channel, then_die
        relay.on_call = self._serve

    def _serve(self, name, request, forward):
        if self.reached.is_set() and self._then_die:
            raise self._relay.Cut
        if name == "take" and self._channel in request.Channel and not self.reached.is_set():
            self.reached.set()
            self.resume.wait(60)
        return forward()


@pytest.fixture
def calls(relay):
    """The name of each call that passes the relay."""
    names = []
    relay.on_call = lambda name, request, forward: names.append(name) or forward()
    return names


@pytest.fixture
def stall_removal(relay):
    return lambda channel="", then_die=False: Stall(relay, channel, then_die)
