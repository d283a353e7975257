import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc import kubemq_pb2_grpc as rpc

from kubemq_celery_common import ConnectionFailed, Refused
from kubemq_celery_common.census import take_census
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings


@pytest.fixture
def client(kubemq_url):
    return Client(Settings.read(kubemq_url, {}))


@pytest.fixture
def channel(kubemq_prefix):
    return f"{kubemq_prefix}channel"


def test_threads_share_a_client(client, channel):
    bodies = [str(n).encode() for n in range(200)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda body: client.send(Message(channel, body)), bodies))
    assert sorted(message.body for message in client.peek(channel, 200)) == sorted(bodies)


def test_a_refused_send_raises_alone_and_in_a_batch(client, channel):
    with pytest.raises(Refused, match="Error 120"):
        client.send(Message("not a name", b"x"))
    with pytest.raises(Refused, match="Error 135"):
        client.send_batch([Message(channel, b"x"), Message(channel, b"x", delay=10**8)])
    with pytest.raises(Refused, match="Error 120"):
        client.send_repeatable(Message("not a name", b"x"))


@pytest.mark.parametrize("size", [1, 2**20])
def test_a_repeatable_message_is_stored(client, channel, size):
    client.send_repeatable(Message(channel, b"x" * size))
    assert client.peek(channel)[0].body == b"x" * size


class FaultyBatches(rpc.kubemqServicer):
    """The community server's two faults with a batch, which cannot be provoked at will."""

    def __init__(self):
        self.sent_alone = []

    def SendQueueMessagesBatch(self, request, context):
        if len(request.Messages) == 1:
            given_up = threading.Event()
            if context.add_callback(given_up.set):
                given_up.wait()
        skipped = [pb.SendQueueMessageResult() for _ in request.Messages[1:]]
        return pb.QueueMessagesBatchResponse(
            Results=[pb.SendQueueMessageResult(SentAt=1), *skipped]
        )

    def SendQueueMessage(self, request, context):
        self.sent_alone.append(request.Body)
        return pb.SendQueueMessageResult(SentAt=1)


@pytest.fixture
def faulty():
    service, server = FaultyBatches(), grpc.server(ThreadPoolExecutor(2))
    rpc.add_kubemqServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield Client(Settings.read(f"kubemq://127.0.0.1:{port}", {})), service
    server.stop(None).wait()


def test_a_batch_whose_end_was_skipped_in_silence_raises(faulty):
    client, _ = faulty
    with pytest.raises(ConnectionFailed, match="did not confirm a message on 'second'"):
        client.send_batch([Message("first", b"x"), Message("second", b"x")])


def test_a_repeatable_message_is_sent_again_if_unanswered(faulty):
    client, service = faulty
    client.send_repeatable(Message("channel", b"again"))
    assert service.sent_alone == [b"again"]


def test_an_oversized_message_is_refused(kubemq_url, channel):
    with pytest.raises(Refused, match="max_send_size"):
        Client(Settings.read(kubemq_url, {"max_send_size": 1000})).send(
            Message(channel, b"x" * 1001)
        )


def test_settlements_hold_once_confirmed_and_the_rest_returns(client, channel):
    client.send_batch(Message(channel, body) for body in (b"acked", b"moved", b"returned"))
    with client.downstream() as stream:
        taken = stream.get(channel, 3)
        stream.ack(taken, taken.messages[:1])
        stream.move(taken, taken.messages[1:2], f"{channel}.other")
        assert stream.confirm(taken)
    assert client.watch(channel, 10).result().body == b"returned"
    assert client.peek(f"{channel}.other")[0].body == b"moved"


def test_a_refused_settlement_raises(client, channel):
    client.send(Message(channel, b"x"))
    with client.downstream() as stream:
        taken = stream.get(channel)
        stream.move(taken, taken.messages, "not a name")
        with pytest.raises(Refused, match="settle"):
            stream.confirm(taken)


def test_a_subscription_misses_nothing_published_after_it_is_made(client, channel):
    for number in range(20):
        events = queue.SimpleQueue()
        subscription = client.subscribe(f"{channel}.{number}", events.put)
        client.publish(Message(f"{channel}.{number}", b"first"))
        assert events.get(timeout=10).body == b"first"
        subscription.close()


def test_depths_allow_for_the_names_that_the_server_trims(client, channel):
    for name in (f"E{channel}1", f"S{channel}2", f"U{channel}2"):
        client.send(Message(name, b"x"))
    depths = client.depths([f"E{channel}1", f"S{channel}2", f"{channel}3"])
    assert {name: depth.waiting for name, depth in depths.items()} == {
        f"E{channel}1": 1,
        f"{channel}3": 0,
    }


@pytest.mark.kubemq(max_delay_seconds=77, max_expiration_seconds=86400)
def test_limits_are_found_without_storing_anything(client, kubemq_broker):
    assert client.limits() == (77, 86400)
    assert not kubemq_broker.channels()


@pytest.mark.kubemq(only="fake")
def test_every_call_has_a_deadline(kubemq_url, kubemq_broker, channel):
    client = Client(Settings.read(kubemq_url, {"connection_timeout": 0.3}))
    message = Message(channel, b"x")
    calls = [
        client.ping,
        lambda: client.send(message),
        lambda: client.send_batch([message, message]),
        lambda: client.send_repeatable(message),
        lambda: client.peek(channel),
        lambda: client.publish(message),
        lambda: client.subscribe(channel, print),
        lambda: client.depths([channel]),
        lambda: client.downstream().get(channel),
    ]
    with kubemq_broker.stall():
        for call in calls:
            with pytest.raises(ConnectionFailed, match="answer"):
                call()


def test_a_namespace_hides_its_channels_from_other_clients(kubemq_url, client, channel):
    apart = Client(Settings.read(kubemq_url, {"namespace": "apart"}))
    apart.send_batch([Message(channel, b"1"), Message(channel, b"2")])
    assert client.depths([channel])[channel].waiting == 0
    assert apart.depths([channel])[channel].waiting == take_census(apart)[channel].waiting == 2
    with apart.downstream() as stream:
        taken = stream.get(channel)
        stream.move(taken, taken.messages, f"{channel}.moved")
        stream.confirm(taken)
    assert apart.peek(f"{channel}.moved")[0].channel == f"{channel}.moved"
    assert client.peek(f"ns.apart.{channel}.moved")[0].body == b"1"


def test_a_server_without_channel_management_keeps_its_channels(client, channel):
    client.send(Message(channel, b"x"))
    assert not client.delete_channel(channel)
    assert client.peek(channel)


@pytest.mark.kubemq(channel_management=True)
def test_channels_are_listed_and_deleted_where_the_server_offers_it(client, channel):
    client.send(Message(channel, b"x"))
    assert client.list_channels() == {channel: 1}
    assert client.delete_channel(channel)
    assert client.list_channels() == {}
