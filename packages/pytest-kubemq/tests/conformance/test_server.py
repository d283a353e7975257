"""Ping, channel management, TLS and restarts."""

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb

from pytest_kubemq._plugin import _SUPPLIER
from pytest_kubemq._settings import UnsupportedSetting


def test_ping_names_the_host_and_the_start_time(wire):
    reply = wire.stub.Ping(pb.Empty(), timeout=30)
    assert reply.Host
    assert 10**9 < reply.ServerStartTime < 10**10


def test_any_token_is_accepted(wire, q):
    metadata = [("authorization", "junk")]
    assert not wire.stub.SendQueueMessage(wire.message(q), timeout=30, metadata=metadata).IsError


def test_nobody_answers_a_channel_management_request(wire):
    with pytest.raises(grpc.RpcError) as raised:
        wire.list_queues()
    assert raised.value.details() == "Error 301: timeout for request message"


@pytest.fixture
def tls_broker(pytestconfig, certificates):
    settings = {
        "profile": "community",
        "tls_cert_file": certificates.server,
        "tls_key_file": certificates.server_key,
        "tls_ca_file": certificates.ca,
    }
    try:
        with pytestconfig.stash[_SUPPLIER].broker(settings) as broker:
            yield broker
    except UnsupportedSetting as reason:
        pytest.skip(str(reason))


def test_a_tls_server_serves_only_tls(tls_broker, certificates, connect, q):
    connect(tls_broker, grpc.ssl_channel_credentials(certificates.ca.read_bytes())).send(q)
    assert tls_broker.channels() == [q]
    assert tls_broker.url.startswith("kubemq+tls://")
    with pytest.raises(grpc.RpcError) as raised:
        connect(tls_broker).send(q)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("kill", [False, True])
def test_a_restart_keeps_what_was_confirmed_and_ends_streams(own_broker, wire, connect, q, kill):
    wire.send(q, b"acked")
    wire.take(q)
    wire.await_info(q, Waiting=0)
    wire.send(q, b"waiting")
    wire.send(f"{q}-later", b"delayed", policy={"DelaySeconds": 2})
    stream = wire.stream()
    stream.ask(pb.ActiveOffsets, "none")

    own_broker.restart(kill=kill)

    assert stream.call.code() == grpc.StatusCode.UNAVAILABLE
    wire = connect(own_broker)
    assert wire.bodies(wire.take(q)) == [b"waiting"]
    assert wire.bodies(wire.take(f"{q}-later")) == [b"delayed"]


def test_a_clean_restart_returns_a_held_message_uncounted(own_broker, wire, connect, q):
    wire.send(q, b"first use", b"held")
    wire.take(q)
    wire.stream().get(q)
    own_broker.restart()
    (message,) = connect(own_broker).take(q).Messages
    assert (message.Body, message.Attributes.ReceiveCount) == (b"held", 1)


def test_a_restart_can_discard_the_data(own_broker, wire, q):
    wire.send(q)
    address = own_broker.address
    own_broker.restart(keep_data=False, kill=True)
    assert (own_broker.address, own_broker.channels()) == (address, [])
