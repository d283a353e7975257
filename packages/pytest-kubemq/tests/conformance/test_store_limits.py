"""The store's limits, which are off by default."""

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb

pytestmark = pytest.mark.usefixtures("kubemq_broker")


@pytest.mark.kubemq(max_messages=10)
@pytest.mark.parametrize(("read_before", "waiting"), [(False, 10), (True, 30)])
def test_the_oldest_messages_go_silently_and_count_until_a_read(wire, q, read_before, waiting):
    wire.send(q, b"first")
    if read_before:
        wire.take(q)
    wire.send(q, *(b"%d" % number for number in range(30)))
    wire.await_info(q, Messages=10, FirstSequence=22, Waiting=waiting)
    assert wire.bodies(wire.peek(q)) == [b"20"]
    wire.await_info(q, Waiting=10)


@pytest.mark.kubemq(max_queue_bytes=35_000)
def test_a_channel_keeps_only_so_many_bytes(wire, q):
    wire.send(q, *[b"x" * 10_000] * 5)
    wire.await_info(q, Messages=3, FirstSequence=3)


@pytest.mark.kubemq(max_queues=3)
def test_a_channel_past_the_limit_can_be_neither_written_nor_read(wire, q):
    errors = [wire.try_send(f"{q}{number}").Error for number in range(3)]
    assert errors == ["", "", "too many channels"]
    assert wire.peek(f"{q}2").Error == "Error 121: cannot subscribe to a queue"


@pytest.mark.kubemq(max_subscribers=2)
def test_a_store_subscription_counts_after_it_has_ended(wire, q):
    wire.publish(q, Store=True)
    for number in range(3):
        call = wire.subscribe(q, pb.Subscribe.StartFromFirst, ClientID=f"client{number}")
        if number < 2:
            assert next(call).Sequence == 1
            call.cancel()
    with pytest.raises(grpc.RpcError, match="too many subscriptions per channel"):
        next(call)
