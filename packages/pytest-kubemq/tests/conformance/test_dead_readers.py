"""What a crash leaves of a peek or a take that was open."""

import time

import grpc
import pytest


@pytest.fixture
def crash(own_broker, wire, connect, q):
    """Kills the server during a read that has been sent one message, and connects again."""

    def crash(items, wait, peek):
        read = wire.start_receive(q, items, wait, peek)
        wire.await_info(q, Subscribers=1)
        wire.send(q, b"first")  # A real server writes the reader to disk along with a message.
        wire.await_info(q, Delivered=1, Waiting=int(peek))
        own_broker.restart(kill=True)
        assert read.code() == grpc.StatusCode.UNAVAILABLE
        return connect(own_broker)

    return crash


def test_a_dead_peek_lets_go_to_a_waiting_reader_and_then_holds_again(crash, q):
    wire = crash(10, wait=3, peek=True)
    assert wire.bodies(wire.receive(q)) == [b"first"]
    started = time.monotonic()
    wire.send(q, b"second")
    assert wire.bodies(wire.receive(q)) == [b"second"]
    assert 3.9 < time.monotonic() - started < 8


def test_a_dead_peek_keeps_a_message_if_nobody_waits_when_it_would_let_go(crash, q):
    wire = crash(10, wait=3, peek=True)
    wire.receive(q)
    sent = wire.send(q, b"second").SentAt
    wire.await_time(sent + 4.5e9)
    assert wire.bodies(wire.receive(q)) == [b"second"]
    assert time.time_ns() - sent > 7.9e9


def test_a_dead_take_holds_one_message(crash, q):
    wire = crash(2, wait=30, peek=False)
    wire.send(q, b"1", b"2", b"3")
    # A real server may not have stored the ack of the first message. That is then the one held.
    assert wire.bodies(wire.receive(q, 4, wait=2)) in ([b"2", b"3"], [b"1", b"2", b"3"])
    assert wire.info(q).Waiting == 1


def test_a_dead_take_inherits_all_that_a_peek_has_seen(crash, q):
    wire = crash(2, wait=30, peek=False)
    wire.send(q, b"1", b"2", b"3")
    assert len(wire.bodies(wire.peek(q, 2))) == 2
    wire.await_time(time.time_ns() + 0.5e9)  # They are offered again after 0.1 s, to nobody.
    wire.receive(q, 4, wait=1)
    assert wire.info(q).Waiting == 3


@pytest.mark.parametrize(
    "seconds",
    [
        pytest.param(1, marks=pytest.mark.kubemq(dead_take_seconds=1)),
        pytest.param(120, marks=pytest.mark.slow),
    ],
)
def test_a_dead_take_lets_go_after_its_ack_wait(crash, q, seconds):
    started = time.monotonic()
    wire = crash(2, wait=30, peek=False)
    wire.send(q, b"1")
    wire.receive(q, wire.info(q).Waiting - 1, wait=1)  # All but the one that is held.
    assert wire.bodies(wire.start_receive(q, wait=seconds + 30, timeout=None).result())
    assert time.monotonic() - started > seconds - 0.1
