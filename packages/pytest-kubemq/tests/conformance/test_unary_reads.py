"""Receive, peek, purge and QueuesInfo."""

import time

import grpc
import pytest
from kubemq.grpc import kubemq_pb2 as pb


def test_receive_removes_what_it_returns(wire, q):
    wire.send(q, b"1", b"2", b"3")
    reply = wire.receive(q, 2)
    assert (wire.bodies(reply), reply.MessagesReceived, reply.IsPeak) == ([b"1", b"2"], 2, False)
    assert wire.bodies(wire.receive(q)) == [b"3"]


@pytest.mark.parametrize("peek", [False, True])
def test_with_too_few_messages_it_waits_at_least_a_second(wire, q, peek):
    wire.send(q, b"1")
    started = time.monotonic()
    assert wire.bodies(wire.start_receive(q, 2, 0, peek).result()) == [b"1"]
    assert time.monotonic() - started >= 1


def test_its_limits(wire, q):
    too_many = (
        "Error 122: max messages should be between 1 and max message setting in kubemq config"
    )
    assert wire.receive(q, 0).Error == wire.receive(q, 1025).Error == too_many + "  "
    assert wire.receive(q, wait=3601).Error.startswith("Error 136: invalid wait timeout")
    assert wire.start_purge(q, wait=-1).result().Error.startswith("Error 136")


def test_a_peek_leaves_the_message_and_its_count(wire, q):
    wire.send(q, b"1", policy={"MaxReceiveCount": 1})
    for _ in range(3):
        assert wire.peek(q).Messages[0].Attributes.ReceiveCount == 1
    assert wire.bodies(wire.take(q)) == [b"1"]


def test_all_waiting_peekers_see_a_new_message(wire, q):
    peeks = [wire.start_receive(q, peek=True) for _ in range(3)]
    wire.await_info(q, Messages=0)
    wire.send(q, b"1")
    assert [wire.bodies(peek.result()) for peek in peeks] == [[b"1"]] * 3


def test_peeks_on_one_channel_take_turns(wire, q):
    wire.peek(q, wait=1)  # Calls that race to be a channel's first can each get a lock.
    started = time.monotonic()
    peeks = [wire.start_receive(q, wait=1, peek=True) for _ in range(2)]
    assert [wire.bodies(peek.result()) for peek in peeks] == [[], []]
    assert time.monotonic() - started >= 2


def test_a_deadline_frees_the_turn(wire, q):
    wire.send(q, b"1")
    cut_off = wire.start_receive(q, 2, wait=3600, peek=True, timeout=0.5)
    # A real server sees the deadline too, and its reply can beat the client's own timer.
    assert cut_off.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.OK)
    assert wire.bodies(wire.peek(q)) == [b"1"]


def test_a_take_waits_for_its_turn_behind_a_peek(wire, q):
    wire.send(q, b"1")
    peek = wire.start_receive(q, 2, peek=True)
    wire.await_info(q, Delivered=1)
    take = wire.start_receive(q, wait=1)
    with pytest.raises(grpc.FutureTimeoutError):
        take.result(timeout=1.5)
    peek.cancel()
    assert wire.bodies(take.result()) == [b"1"]


def test_takes_at_the_same_time_get_runs_of_messages_in_order(wire, q):
    bodies = [b"%02d" % number for number in range(40)]
    wire.send(q, *bodies)
    wire.peek(q)
    takes = [wire.start_receive(q, 10) for _ in range(4)]
    runs = sorted(wire.bodies(take.result()) for take in takes)
    assert [body for run in runs for body in run] == bodies


def test_a_take_that_is_cut_off_loses_what_it_has_gathered(wire, q):
    wire.send(q, b"lost")
    take = wire.start_receive(q, 2)
    wire.await_info(q, Waiting=0)
    take.cancel()
    assert wire.bodies(wire.peek(q, wait=1)) == []


def test_a_deadline_ends_a_take_before_its_wait(wire, q):
    cut_off = wire.start_receive(q, wait=3600, timeout=0.3)
    assert cut_off.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.OK)
    assert wire.bodies(wire.peek(q, wait=1)) == []  # Its turn shows that the take has ended.
    wire.send(q, b"1")
    assert wire.bodies(wire.receive(q)) == [b"1"]


def test_a_deadline_counts_the_wait_for_the_turn(wire, q):
    wire.send(q, b"1")
    peek = wire.start_receive(q, 2, peek=True)
    wire.await_info(q, Delivered=1)
    assert wire.start_receive(q, timeout=0.3).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    peek.cancel()
    assert wire.bodies(wire.receive(q)) == [b"1"]


def test_a_waiting_peek_hides_what_it_has_seen(wire, q):
    wire.send(q, b"1")
    peek = wire.start_receive(q, 2, peek=True)
    wire.await_info(q, Delivered=1)
    assert wire.bodies(wire.take(q, wait=1)) == []
    peek.cancel()
    assert wire.bodies(wire.take(q)) == [b"1"]


def test_a_peek_does_not_show_a_held_message(wire, q):
    wire.send(q, b"held", b"free")
    wire.stream().get(q)
    assert wire.bodies(wire.peek(q)) == [b"free"]


def test_a_peek_skips_and_counts_expired_messages(wire, q):
    expiring = wire.send(q, b"old", policy={"ExpirationSeconds": 1})
    wire.send(q, b"live")
    wire.await_time(expiring.ExpirationAt)
    reply = wire.peek(q)
    assert (wire.bodies(reply), reply.MessagesExpired) == ([b"live"], 1)


def test_a_peek_creates_its_channel(wire, q):
    assert q not in wire.broker.channels()
    wire.peek(q, wait=1)
    assert q in wire.broker.channels()
    (info,) = wire.info(q).Queues
    assert (info.Messages, info.Sent, info.Waiting, info.Subscribers) == (0, 1, 0, 1)


def test_a_purge_takes_its_whole_wait_and_whatever_arrives_meanwhile(wire, q):
    wire.send(q, b"1", b"2")
    started = time.monotonic()
    purge = wire.start_purge(q, wait=3)
    wire.await_info(q, Waiting=0)
    wire.send(q, b"3")
    assert purge.result().AffectedMessages == 3
    assert time.monotonic() - started >= 3


def test_held_and_delayed_messages_survive_a_purge(wire, q):
    wire.send(q, b"held")
    stream = wire.stream()
    reply = stream.get(q)
    wire.send(q, b"delayed", policy={"DelaySeconds": 4})
    assert wire.start_purge(q).result().AffectedMessages == 0
    stream.settle(pb.CloseByClient, reply)
    assert wire.bodies(wire.take(q, 2)) == [b"held", b"delayed"]


def test_waiting_counts_held_messages_and_not_delayed_ones(wire, q):
    wire.send(q, b"1", b"2", b"3")
    wire.send(q, policy={"DelaySeconds": 60})
    stream = wire.stream()
    reply = stream.get(q)
    assert wire.info(q).Waiting == 3
    stream.settle(pb.AckAll, reply)
    wire.await_info(q, Waiting=2, Messages=3, FirstSequence=1, LastSequence=3)


def test_queues_info_filters_by_exact_names(wire, q):
    wire.send(f"{q}1")
    wire.send(f"{q}2", b"1", b"2")
    assert wire.info(q).TotalQueue == 0
    both = wire.info(f"{q}1;{q}2")
    assert (both.TotalQueue, both.Waiting) == (2, 3)
    assert {f"{q}1", f"{q}2"} <= {queue.Name for queue in wire.info("").Queues}


def test_queues_info_trims_the_letters_of_its_prefix_from_names(wire, q):
    wire.send(f"_{q}-EU")
    assert wire.info(f"_{q}-EU").TotalQueue == 0
    assert [queue.Name for queue in wire.info(f"{q}-").Queues] == [f"{q}-"]
