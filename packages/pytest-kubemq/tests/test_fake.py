"""What only the fake does: its life cycle, clock, faults and options."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import kubemq
import pytest
from kubemq.grpc import kubemq_pb2 as pb

from pytest_kubemq import BrokerError, FakeKubeMQ

pytestmark = pytest.mark.kubemq(only="fake", profile="community")


def bodies(messages):
    return [message.body for message in messages]


def code_of(action):
    with pytest.raises(grpc.RpcError) as raised:
        action()
    return raised.value.code()


def test_stop_ends_every_wait_and_leaves_no_thread_or_port(connect):
    before = set(threading.enumerate())
    with FakeKubeMQ() as broker:
        wire = connect(broker)
        stream = wire.stream()
        stream.start_get("a", wait=3600)
        calls = [stream.call, wire.start_receive("b", wait=3600), wire.subscribe("c")]
        broker.wait_for(lambda: broker.channels() == ["a", "b"])
    assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
    wire.close()
    broker.wait_for(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(broker.address.split(":"))


def test_a_fake_that_nobody_stops_lets_the_interpreter_exit():
    source = """if True:
        import grpc, pytest_kubemq
        from kubemq.grpc import kubemq_pb2 as pb, kubemq_pb2_grpc as stubs
        broker = pytest_kubemq.FakeKubeMQ()
        broker.start()
        call = stubs.kubemqStub(grpc.insecure_channel(broker.address)).AckAllQueueMessages.future(
            pb.AckAllQueueMessagesRequest(ClientID="tests", Channel="q", WaitTimeSeconds=3600)
        )
        broker.wait_for(broker.channels, 30)
    """
    assert subprocess.run([sys.executable, "-c", source], timeout=60).returncode == 0


def test_stop_and_start_keep_the_port_and_the_data(kubemq_broker, wire, connect):
    wire.send("q", b"1")
    address = kubemq_broker.address
    for action in (kubemq_broker.stop, kubemq_broker.start):
        action()
        action()
    assert kubemq_broker.address == address
    assert wire.bodies(connect(kubemq_broker).take("q")) == [b"1"]


def test_a_stop_does_not_let_an_auto_ack_get_keep_its_part(kubemq_broker, wire):
    wire.send("q", b"1")
    wire.stream().start_get("q", 2, AutoAck=True)
    wire.await_info("q", Delivered=1)
    kubemq_broker.stop()
    assert bodies(kubemq_broker.waiting("q")) == [b"1"]


def test_a_taken_port_is_an_error(kubemq_address):
    with pytest.raises(BrokerError, match=f"cannot listen on {kubemq_address}: the port is taken"):
        FakeKubeMQ(kubemq_address.split(":")[1]).start()


def test_there_is_no_address_before_the_start():
    with pytest.raises(BrokerError, match="until it is started"):
        _ = FakeKubeMQ().url


def test_hundreds_of_streams_each_get_one_message(kubemq_broker, wire):
    streams = [wire.stream() for _ in range(300)]
    for stream in streams:
        stream.start_get("q", wait=100)
    wire.await_info("q", Subscribers=300)
    sent = [b"%03d" % number for number in range(300)]
    wire.batch([wire.message("q", body) for body in sent])
    assert sorted(body for stream in streams for body in wire.bodies(stream.read())) == sent


def test_competing_consumers_get_every_message_once(kubemq_broker, wire):
    def consume(stream):
        seen = []
        while kubemq_broker.waiting("q"):
            reply = stream.get("q", 4, wait=1)
            seen += wire.bodies(reply)
            if reply.Messages:
                stream.settle(pb.AckAll, reply)
        return seen

    sent = [b"%03d" % number for number in range(600)]
    wire.batch([wire.message("q", body) for body in sent])
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(consume, [wire.stream() for _ in range(4)]))
    assert sorted(body for share in shares for body in share) == sent


def test_advance_releases_a_delay_to_a_waiting_consumer(kubemq_broker, wire):
    wire.send("q", b"1", policy={"DelaySeconds": 3600})
    stream = wire.stream()
    stream.start_get("q")
    kubemq_broker.advance(3000)
    assert bodies(kubemq_broker.delayed("q")) == [b"1"]
    kubemq_broker.advance(" 600 ")
    assert wire.bodies(stream.read()) == [b"1"]


def test_one_advance_passes_through_the_delay_and_then_the_expiry(kubemq_broker, wire):
    wire.send("q", b"expires", policy={"DelaySeconds": 100, "ExpirationSeconds": 100})
    wire.send("q", b"lives", policy={"DelaySeconds": 100, "ExpirationSeconds": 1000})
    kubemq_broker.advance(250)
    assert bodies(kubemq_broker.waiting("q")) == [b"lives"]


@pytest.mark.kubemq(max_delayed_messages=1, retention_seconds=100)
def test_retention_takes_a_delayed_message_that_never_got_its_turn(kubemq_broker, wire):
    wire.send("q", b"watched", b"in line", policy={"DelaySeconds": 150})
    kubemq_broker.advance(200)
    assert bodies(kubemq_broker.waiting("q")) == [b"watched"]
    assert kubemq_broker.delayed() == []


def test_retention_takes_stored_events(kubemq_broker, wire):
    wire.publish("log", b"old", Store=True)
    kubemq_broker.advance(86400)
    wire.publish("log", b"new", Store=True)
    assert next(wire.subscribe("log", pb.Subscribe.StartFromFirst)).Body == b"new"


def test_a_store_subscription_can_start_some_seconds_ago(kubemq_broker, wire):
    wire.publish("log", b"old", Store=True)
    kubemq_broker.advance(1000)
    wire.publish("log", b"new", Store=True)
    assert next(wire.subscribe("log", pb.Subscribe.StartAtTimeDelta, 500)).Body == b"new"


def test_drop_connections_ends_streams_and_returns_what_they_held(kubemq_broker, wire, connect):
    wire.send("q", b"1")
    stream = wire.stream()
    stream.get("q")
    kubemq_broker.drop_connections()
    assert stream.call.code() == grpc.StatusCode.UNAVAILABLE
    assert wire.bodies(connect(kubemq_broker).take("q")) == [b"1"]


def test_a_stalled_broker_answers_nothing_and_then_catches_up(kubemq_broker, wire):
    wire.stub.Ping(pb.Empty())
    with kubemq_broker.stall():
        send = wire.stub.SendQueueMessage.future(wire.message("q", b"1"))
        ping = wire.stub.Ping.future(pb.Empty(), timeout=0.3)
        assert ping.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert (send.done(), kubemq_broker.waiting()) == (False, [])
    assert not send.result(30).IsError
    assert bodies(kubemq_broker.waiting()) == [b"1"]


def test_a_stalled_broker_can_be_stopped(kubemq_broker, wire):
    stream = wire.stream()
    stream.start_get("q")
    wire.await_info("q", Subscribers=1)
    with kubemq_broker.stall():
        kubemq_broker.stop()
    assert stream.call.code() == grpc.StatusCode.UNAVAILABLE


def test_refuse_sends_counts_messages_however_they_come(kubemq_broker, wire):
    kubemq_broker.refuse_sends("2")
    assert wire.try_send("q", b"1").Error.startswith("Error 130")
    results = wire.batch([wire.message("q", b"2"), wire.message("q", b"3")]).Results
    assert [result.IsError for result in results] == [True, False]
    assert bodies(kubemq_broker.waiting()) == [b"3"]


def test_refuse_sends_can_single_out_a_channel(kubemq_broker, wire):
    kubemq_broker.refuse_sends(channel="b")
    assert [wire.try_send(name).IsError for name in "abb"] == [False, True, False]


@pytest.mark.parametrize(
    ("method", "argument", "complaint"),
    [
        ("advance", -1, "seconds must be a number of seconds, 0 or more, not -1"),
        ("advance", "soon", "seconds must be"),
        ("refuse_sends", 1.5, "count must be a whole number"),
        ("restart", "maybe", "keep_data must be true or false"),
    ],
)
def test_a_bad_argument_is_named(kubemq_broker, method, argument, complaint):
    with pytest.raises(ValueError, match=complaint):
        getattr(kubemq_broker, method)(argument)


@pytest.mark.kubemq(transaction_timeout=60)
def test_a_transaction_timeout_takes_a_message_back(kubemq_broker, wire):
    wire.send("q", b"1")
    stream = wire.stream()
    reply = stream.get("q")
    kubemq_broker.advance(60)
    assert stream.ask(pb.AckAll, reply).Error == "cannot ack messages with closed response "
    assert bodies(kubemq_broker.waiting("q")) == [b"1"]


@pytest.mark.kubemq(token="secret")
def test_a_token_is_required_for_all_but_ping(kubemq_address, wire):
    wrong = [("authorization", "wrong")]
    for action in (
        lambda: wire.send("q"),
        lambda: wire.take("q"),
        lambda: next(wire.subscribe("q")),
        lambda: wire.stub.SendQueueMessage(wire.message("q"), metadata=wrong),
    ):
        assert code_of(action) == grpc.StatusCode.UNAUTHENTICATED
    assert wire.stub.Ping(pb.Empty()).Host
    with kubemq.QueuesClient(kubemq_address, "tests", auth_token="secret") as client:
        assert not client.send_queue_message(kubemq.QueueMessage("q", body=b"1")).is_error


def test_mutual_tls_needs_a_client_certificate(certificates, connect):
    authority = certificates.ca.read_bytes()
    identity = certificates.client_key.read_bytes(), certificates.client.read_bytes()
    with FakeKubeMQ(
        tls_cert_file=certificates.server,
        tls_key_file=certificates.server_key,
        tls_ca_file=certificates.ca,
        mutual_tls=True,
    ) as broker:
        connect(broker, grpc.ssl_channel_credentials(authority, *identity)).send("q", b"1")
        stranger = connect(broker, grpc.ssl_channel_credentials(authority))
        assert code_of(lambda: stranger.send("q")) == grpc.StatusCode.UNAVAILABLE
        assert bodies(broker.waiting()) == [b"1"]


def test_tls_files_that_do_not_match_are_an_error(certificates):
    broker = FakeKubeMQ(tls_cert_file=certificates.server, tls_key_file=certificates.client_key)
    with pytest.raises(BrokerError, match="not a matching PEM certificate and key"):
        broker.start()


@pytest.mark.kubemq(channel_management=True)
def test_the_sdk_manages_queues(kubemq_address, wire):
    wire.send("orders", b"1", b"2")
    with kubemq.QueuesClient(kubemq_address, "tests") as client:
        assert client.create_queues_channel("mail")
        listed = {each.name: each.outgoing.waiting for each in client.list_queues_channels("")}
        assert listed == {"mail": 0, "orders": 2}
        assert [each.name for each in client.list_queues_channels("ord")] == ["orders"]
        assert client.delete_queues_channel("orders")
        assert [each.name for each in client.list_queues_channels("")] == ["mail"]
        with pytest.raises(kubemq.KubeMQChannelError, match="invalid publish request"):
            client.create_queues_channel("a/b")


@pytest.mark.kubemq(channel_management=True)
@pytest.mark.parametrize("kind", ["events", "events_store"])
def test_the_sdk_manages_event_channels(kubemq_address, kind):
    with kubemq.PubSubClient(kubemq_address, "tests") as client:
        listing = getattr(client, f"list_{kind}_channels")
        getattr(client, f"create_{kind}_channel")("news")
        assert [(each.name, each.type) for each in listing("")] == [("news", kind)]
        getattr(client, f"delete_{kind}_channel")("news")
        assert listing("") == []


def test_everything_else_is_unimplemented(wire):
    for action in (
        lambda: wire.stub.SendRequest(pb.Request(Channel="commands")),
        lambda: wire.stub.SendResponse(pb.Response()),
        lambda: next(wire.stub.SubscribeToRequests(pb.Subscribe())),
        lambda: next(wire.stub.StreamQueueMessage(iter([]))),
    ):
        assert code_of(action) == grpc.StatusCode.UNIMPLEMENTED


def test_the_command_serves_until_it_is_terminated():
    command = [sys.executable, "-m", "pytest_kubemq", "--port", "0", "--max-delay-seconds", "5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split("kubemq://")[1].strip()
            with kubemq.QueuesClient(address, "tests") as client:
                late = kubemq.QueueMessage("q", body=b"1", delay_in_seconds=6)
                assert client.send_queue_message_simple(late).error.startswith("Error 135")
        finally:
            process.terminate()
    assert address.startswith("127.0.0.1:")
    assert process.returncode == 0


def test_the_command_names_a_bad_or_taken_port(kubemq_address):
    taken = kubemq_address.split(":")[1]
    for port, complaint in [("70000", "port must be a whole number"), (taken, "port is taken")]:
        command = [sys.executable, "-m", "pytest_kubemq", "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode != 0
        assert complaint in result.stderr
        assert "Traceback" not in result.stderr
