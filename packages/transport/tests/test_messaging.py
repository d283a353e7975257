"""Bare Kombu against a server."""

import os
import signal
import subprocess
import sys
import time

import pytest
from kombu import Exchange, Producer, Queue, binding
from kombu.exceptions import ChannelError
from kombu.transport.virtual import UndeliverableWarning

from kubemq_celery_common import ConnectionFailed, Refused
from tests.support.deployment import wait_until


def publish(connection, queue, bodies, **options):
    producer = connection.Producer()
    for body in bodies:
        producer.publish(body, routing_key=queue.name, declare=[queue], **options)


def receive(connection, queues, count, **options):
    got = []
    connection.Consumer(queues, on_message=got.append, **options).consume()
    for _ in range(count):
        connection.drain_events(timeout=30)
    return got


def payloads(messages):
    return [message.payload for message in messages]


def size(connection, queue):
    return queue(connection).queue_declare(passive=True).message_count


def test_each_drain_delivers_one_message_in_order(connect, name):
    publish(connect(), Queue(name), range(300))
    assert payloads(receive(connect(), [Queue(name)], 300)) == list(range(300))


def test_prefetch_holds_messages_back_until_an_ack(connect, name):
    connection = connect()
    publish(connection, Queue(name), range(5))
    got = receive(connection, [Queue(name)], 2, prefetch_count=2)
    with pytest.raises(TimeoutError):
        connection.drain_events(timeout=0.3)
    wait_until(lambda: size(connection, Queue(name)) == 3)
    got[1].ack(multiple=True)
    connection.drain_events(timeout=30)
    connection.drain_events(timeout=30)
    assert payloads(got) == [0, 1, 2, 3]


def test_closing_returns_what_was_not_acked(connect, name):
    first = connect()
    publish(first, Queue(name), range(3))
    got = receive(first, [Queue(name)], 2)
    got[0].ack()
    first.close()
    with pytest.raises(ConnectionFailed, match="closed"):
        got[1].ack()
    again = receive(connect(), [Queue(name)], 2)
    assert {m.payload: m.delivery_info["redelivered"] for m in again} == {1: True, 2: False}


@pytest.mark.parametrize("trimmed", [False, True], ids=["reported", "counted"])
def test_size_purge_and_delete_are_exact_past_1024(connect, name, trimmed):
    connection = connect()
    queue = Queue(f"S{name}" if trimmed else name, max_priority=3)
    publish(connection, Queue(f"E{name}" if trimmed else f"{name}.other"), ["bystander"])
    publish(connection, queue, range(1100))
    publish(connection, queue, range(5), priority=2)
    assert size(connect(), Queue(queue.name)) == 1105
    assert queue(connection).purge() == 1105
    publish(connection, queue, range(2))
    queue(connection).delete()
    if not trimmed:  # Otherwise the community server may have the bystander under that name.
        with pytest.raises(ChannelError, match="NOT_FOUND"):
            size(connection, queue)
    queue(connection).declare()
    assert size(connection, queue) == 0


@pytest.mark.parametrize("dead_letters", [False, True])
@pytest.mark.parametrize("by", ["option", "message", "producer's queue", "consumer's queue"])
def test_messages_expire(connect, name, by, dead_letters):
    dead = {"dead_letter_queue": f"{name}.dead"} if dead_letters else {}
    producer = connect(message_expiration="0.2" if by == "option" else None, **dead)
    ttl = {side: 0.2 if by.startswith(side) else None for side in ("producer", "consumer")}
    expiration = 0.2 if by == "message" else None
    publish(producer, Queue(name, message_ttl=ttl["producer"]), ["old"], expiration=expiration)
    expired = time.time() + 0.3
    while time.time() < expired:
        time.sleep(0.05)

    consumer = connect(**dead)
    assert Queue(name, message_ttl=ttl["consumer"])(consumer).queue_declare()
    assert Queue(name)(consumer).get() is None
    wait_until(lambda: size(consumer, Queue(name)) == 0)
    if dead_letters:
        letter = Queue(f"{name}.dead")(consumer).get(no_ack=True)
        assert (letter.payload, letter.headers["x-death"][0]["reason"]) == ("old", "expired")


def test_an_expiration_beyond_the_server_s_cap_is_accepted(connect, name):
    publish(connect(message_expiration=86400), Queue(name), ["kept"])
    assert payloads(receive(connect(), [Queue(name)], 1)) == ["kept"]


def test_a_binding_works_from_another_connection_until_it_is_removed(connect, name):
    exchange = Exchange(f"{name}.exchange", "topic")
    queue = Queue(name, exchange, "a.#")(connect())
    queue.declare()
    producer = connect().Producer()
    producer.publish("bound", exchange=exchange.name, routing_key="a")
    queue.unbind_from(exchange, "a.#")
    with pytest.warns(UndeliverableWarning):
        producer.publish("unbound", exchange=exchange.name, routing_key="a")
    with pytest.raises(Refused, match="No queue is bound"):
        producer.publish("unbound", exchange=exchange.name, routing_key="a", mandatory=True)
    assert queue.get(no_ack=True).payload == "bound"
    assert queue.get() is None


@pytest.mark.parametrize("temporary", [False, True])
def test_a_queue_gets_a_message_once_however_many_patterns_match(connect, name, temporary):
    exchange = Exchange(f"{name}.exchange", "topic")
    bindings = [binding(exchange, pattern) for pattern in ("a.*", "#.b")]
    queue = Queue(name, bindings=bindings, durable=not temporary, auto_delete=temporary)
    connection = connect()
    got = receive(connection, [queue], 0, no_ack=True)
    for key in ("a.b", "a.c", "c.b"):
        connect().Producer().publish(key, exchange=exchange.name, routing_key=key)
        connection.drain_events(timeout=30)
    with pytest.raises(TimeoutError):
        connection.drain_events(timeout=0.3)
    assert payloads(got) == ["a.b", "a.c", "c.b"]


@pytest.mark.slow
def test_a_run_of_large_messages_arrives(connect, name):
    bodies = ["small"] * 5 + ["x" * 12 * 2**20] * 8
    publish(connect(), Queue(name), bodies)
    assert payloads(receive(connect(), [Queue(name)], len(bodies))) == bodies


@pytest.mark.kubemq(only="fake")
def test_a_refused_publish_raises_even_with_retries(connect, name, kubemq_broker):
    kubemq_broker.refuse_sends()
    with pytest.raises(Refused, match=name):
        publish(connect(), Queue(name), ["refused"], retry=True)


@pytest.mark.skipif(not hasattr(Producer, "batch"), reason="needs Kombu 5.7")
def test_a_batch_is_sent_in_order_and_an_aborted_one_is_not(connect, name):
    connection = connect()
    producer = connection.Producer()
    assert producer.supports_batch_publish
    with pytest.raises(KeyError), producer.batch():
        producer.publish("aborted", routing_key=name)
        raise KeyError
    with producer.batch(max_size=100):
        for number in range(250):
            producer.publish(number, routing_key=name)
        assert size(connection, Queue(name)) == 200
    assert payloads(receive(connection, [Queue(name)], 250)) == list(range(250))


FORK_AND_DIE = """
import os, signal, sys, time, kombu, kubemq_celery
queue = kombu.Connection(sys.argv[1]).SimpleQueue(sys.argv[2])
queue.get(timeout=30)
if not os.fork():
    time.sleep(120)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_live_child_does_not_keep_its_dead_parent_s_messages(connect, name, kubemq_url):
    publish(connect(), Queue(name), ["held"])
    command = [sys.executable, "-c", FORK_AND_DIE, kubemq_url, name]
    parent = subprocess.Popen(command, start_new_session=True)
    try:
        assert parent.wait(60) == -signal.SIGKILL
        assert payloads(receive(connect(), [Queue(name)], 1)) == ["held"]
    finally:
        os.killpg(parent.pid, signal.SIGKILL)


def test_a_private_queue_has_priorities_and_drops_what_has_expired(connect, name):
    connection, queue = connect(), Queue(name, exclusive=True, max_priority=5)
    publish(connection, queue, ["low"], priority=1)
    publish(connection, queue, ["brief"], priority=5, expiration=0.5)
    expired = time.monotonic() + 0.5
    publish(connection, queue, ["high", "also high"], priority=9)
    publish(connection, queue, ["none"])
    while size(connection, queue) < 4 or time.monotonic() < expired:
        time.sleep(0.02)
    got = [receive(connection, [queue], 1)[0].payload for _ in range(4)]
    assert got == ["high", "also high", "low", "none"]
