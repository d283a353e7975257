"""The "current" profile, on the fake and on a community server behind the kit's proxy."""

import json

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb

pytestmark = pytest.mark.kubemq(profile="current")


@pytest.fixture
def nodes(own_broker, connect):
    """A connection to each node, the master first."""
    wires = [connect(own_broker) for _ in range(3)]
    for wire in wires:
        ping(wire)
    return wires


def ping(wire):
    reply = wire.stub.Ping(pb.Empty(), timeout=30)
    return reply.Host, reply.ServerStartTime


def error_of(action):
    with pytest.raises(grpc.RpcError) as raised:
        action()
    return raised.value


def test_it_has_no_queues_info_yet_the_kit_sees_the_channels(own_broker, wire, q):
    wire.send(q)
    assert error_of(lambda: wire.info(q)).code() == grpc.StatusCode.UNIMPLEMENTED
    assert (own_broker.profile, own_broker.channels()) == ("current", [q])


def test_connections_take_turns_over_three_nodes_that_share_the_queues(nodes, connect, q):
    hosts, starts = zip(*map(ping, nodes), strict=True)
    assert len(set(hosts)) == len(set(starts)) == 3
    assert ping(connect(nodes[0].broker)) == ping(nodes[0])
    nodes[0].send(q, b"1", b"2")
    assert nodes[1].bodies(nodes[1].receive(q)) == [b"1"]
    assert nodes[2].bodies(nodes[2].take(q)) == [b"2"]


def test_a_store_client_id_is_unique_only_on_its_node(nodes, q):
    def subscribe(wire):
        return wire.subscribe(q, pb.Subscribe.StartFromFirst, ClientID="same")

    nodes[2].publish(q, b"1", Store=True)
    first, second = subscribe(nodes[0]), subscribe(nodes[1])
    assert next(first).Body == next(second).Body == b"1"
    assert "already registered" in error_of(lambda: next(subscribe(nodes[1]))).details()


def test_only_one_node_lists_channels_and_it_may_not_be_ready(own_broker, nodes):
    nodes[1].send("EMAILS", b"1", b"2")
    own_broker.refuse_listings()
    for wire in nodes[1:]:
        assert error_of(lambda wire=wire: wire.list_queues()).details().startswith("Error 301")
    refused = nodes[0].list_queues()
    assert (refused.Executed, refused.Error) == (False, "cluster snapshot not ready yet")
    (listed,) = json.loads(nodes[0].list_queues().Body)
    assert (listed["name"], listed["outgoing"]["waiting"]) == ("EMAILS", 2)


def test_a_read_may_ask_for_a_hundred_messages(own_broker, wire, q):
    wire.batch([wire.message(q)] * 101)
    assert wire.peek(q, 101).Error.startswith("Error 122")
    assert wire.receive(q, 101).Error.startswith("Error 122")
    assert wire.receive(q, 100).MessagesReceived == 100


def test_four_megabytes_bound_replies_too_and_a_take_past_them_is_lost(own_broker, wire, q):
    too_large = grpc.StatusCode.RESOURCE_EXHAUSTED
    assert error_of(lambda: wire.send(q, bytes(4 * 2**20))).code() == too_large
    wire.send(q, bytes(3 * 2**20), bytes(3 * 2**20), b"last")
    assert error_of(lambda: wire.peek(q, 2)).code() == too_large
    assert error_of(lambda: wire.receive(q, 2)).code() == too_large
    assert wire.receive(q).MessagesReceived == 1
    assert wire.peek(q, wait=1).MessagesReceived == 0


def test_a_cancelled_stream_hands_back_what_it_held(own_broker, wire, q):
    wire.send(q, b"1")
    stream = wire.stream()
    stream.get(q)
    stream.cancel()
    assert wire.bodies(wire.receive(q)) == [b"1"]


def test_a_crash_ends_streams_and_the_address_stays(own_broker, wire, connect, q):
    wire.send(q, b"1")
    stream, address = wire.stream(), own_broker.address
    stream.ask(pb.ActiveOffsets, "none")
    own_broker.restart(kill=True)
    assert (stream.call.code(), own_broker.address) == (grpc.StatusCode.UNAVAILABLE, address)
    assert wire.bodies(connect(own_broker).receive(q)) == [b"1"]
