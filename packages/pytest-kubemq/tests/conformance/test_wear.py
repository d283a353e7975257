"""What a server keeps for each channel and client: files, and metric series."""

import contextlib

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb


def await_series(broker, expected):
    with contextlib.suppress(AssertionError):
        broker.wait_for(lambda: broker.metric_series() == expected, 5)
    assert broker.metric_series() == expected


def test_each_stored_channel_keeps_three_files_open(own_broker, wire):
    assert (own_broker.stored_channels(), own_broker.open_files()) == (set(), 0)
    wire.send("QUEUE")
    wire.receive("QUEUE")
    wire.publish("log", Store=True)
    wire.publish("news")
    own_broker.wait_for(lambda: own_broker.open_files() == 6)
    assert own_broker.stored_channels() == {("queues", "QUEUE"), ("events_store", "log")}


def test_queue_calls_leave_series_until_a_restart(own_broker, wire):
    wire.send("unary", ClientID='a "quoted" one')
    wire.peek("unary")
    wire.send("taken")
    wire.receive("taken")
    wire.peek("empty", wait=1)
    wire.batch([wire.message("first", ClientID="b"), wire.message("second", ClientID="b")])
    stream = wire.stream()
    stream.settle(pb.ReQueueAll, stream.get("first"), ReQueueChannel="moved")
    wire.send("later", policy={"DelaySeconds": 1, "MaxReceiveCount": 1, "MaxReceiveQueue": "dead"})
    stream.settle(pb.NAckAll, stream.get("later"))
    expected = {
        ('a "quoted" one', "unary", "queues/send"),
        ("", "unary", "queues/receive"),
        ("tests", "taken", "queues/send"),
        ("", "taken", "queues/receive"),
        ("tests", "taken", "queues/receive"),
        ("", "empty", "queues/receive"),
        ("", "first", "queues/send"),
        ("b", "first", "queues/send"),
        ("b", "second", "queues/send"),
        ("b", "first", "queues/receive"),
        ("", "later", "queues/send"),
        ("tests", "later", "queues/send"),
        ("tests", "later", "queues/receive"),
        ("tests", "dead", "queues/send"),
    }
    await_series(own_broker, expected)
    own_broker.restart()
    assert own_broker.metric_series() == set()


def test_events_and_requests_leave_series(own_broker, wire):
    wire.publish("log", Store=True)
    next(wire.subscribe("log", pb.Subscribe.StartFromFirst, ClientID="reader"))
    live = wire.subscribe("news.*", ClientID="listener")
    own_broker.wait_for(lambda: ("", "news.*", "events/receive") in own_broker.metric_series())
    wire.publish("news.today")
    next(live)
    management = "kubemq.cluster.internal.requests"
    request = pb.Request(
        RequestTypeData=pb.Request.Query, ClientID="c", Channel=management, Metadata="x", Timeout=50
    )
    with pytest.raises(grpc.RpcError):
        wire.stub.SendRequest(request, timeout=30)
    expected = {
        ("tests", "log", "events_store/send"),
        ("", "log", "events_store/receive"),
        ("reader", "log", "events_store/receive"),
        ("tests", "news.today", "events/send"),
        ("", "news.*", "events/receive"),
        ("listener", "news.today", "events/receive"),
        ("c", management, "queries/send"),
    }
    await_series(own_broker, expected)
