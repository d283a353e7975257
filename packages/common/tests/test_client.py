import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc import kubemq_pb2_grpc as rpc

from kubemq_celery_common import ConnectionFailed, Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings


def test_threads_share_a_client(client, channel):
    bodies = [str(n).encode() for n in range(200)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda body: client.send(Message(channel, body)), bodies))
    assert sorted(
        message.body for message in client.take(channel, 100) + client.take(channel, 100)
    ) == sorted(bodies)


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


def test_a_subscription_misses_nothing_published_after_it_is_made(client, channel):
    for number in range(20):
        events = queue.SimpleQueue()
        subscription = client.subscribe(f"{channel}.{number}", events.put)
        client.publish(Message(f"{channel}.{number}", b"first"))
        assert events.get(timeout=10).body == b"first"
        subscription.close()


@pytest.mark.kubemq(profile="community")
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


@pytest.mark.kubemq(only="fake", profile="community")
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
        lambda: client.start_peek(channel, 1).messages(),
    ]
    with kubemq_broker.stall():
        for call in calls:
            with pytest.raises(ConnectionFailed, match="answer"):
                call()


def test_a_namespace_hides_its_channels_from_other_clients(kubemq_url, client, channel):
    apart = Client(Settings.read(kubemq_url, {"namespace": "apart"}))
    apart.send_batch([Message(channel, b"1"), Message(channel, b"2")])
    assert client.depths([channel])[channel].waiting == 0
    assert apart.depths([channel])[channel].waiting == 2
    assert apart.peek(channel)[0].channel == channel
    assert client.peek(f"ns.apart.{channel}")[0].body == b"1"


@pytest.mark.kubemq(profile="current")
def test_channels_are_listed_through_any_node_and_once_the_list_is_ready(kubemq_broker, channel):
    for node in range(3):
        client = Client(Settings.read(kubemq_broker.url, {"client_id_prefix": f"node{node}"}))
        client.send(Message(channel, b"x"))
        kubemq_broker.refuse_listings(2)
        assert client.list_channels() == {channel: node + 1}


def test_a_subscriber_is_seen_for_as_long_as_it_is_connected(client, channel, kubemq_broker):
    assert not client.has_subscriber(channel, "group")
    subscription = client.subscribe(channel, lambda event: None, group="group")
    assert client.has_subscriber(channel, "group")
    assert not client.has_subscriber(channel, "another")
    subscription.close()
    kubemq_broker.wait_for(lambda: not client.has_subscriber(channel, "group"))
