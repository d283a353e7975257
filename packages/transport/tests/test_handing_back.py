"""What a bare Kombu consumer has taken and not settled goes back, whole and in order."""

import threading

import pytest
from kombu import Queue

from kubemq_celery._consume.receiver import Receiver
from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.timings import timings
from tests.support.isolation import stop_standbys


def publish(connection, queue, count):
    queue(connection).declare()
    for number in range(count):
        connection.Producer().publish(number, routing_key=queue.name)


def drain(connection, queue, count):
    got = []
    with connection.Consumer([queue], on_message=lambda m: (got.append(m.payload), m.ack())):
        while len(got) < count:
            connection.drain_events(timeout=60)
    return got


@pytest.mark.kubemq(only="fake")
@pytest.mark.parametrize("refusals", [1, 20])
def test_a_refusal_while_handing_back_loses_nothing(connect, name, kubemq_broker, refusals):
    connection, got = connect(), []
    publish(connection, Queue(name), 10)
    consumer = connection.Consumer([Queue(name)], on_message=got.append, prefetch_count=3)
    consumer.consume()
    for limit, count in ((3, 3), (10, 5)):
        consumer.qos(prefetch_count=limit)
        while len(got) < count:
            connection.drain_events(timeout=60)
    kubemq_broker.refuse_sends(refusals, channel=name)
    consumer.cancel()
    connection.close()
    kubemq_broker.refuse_sends(0)
    assert sorted(drain(connect(), Queue(name), 10)) == list(range(10))


@pytest.mark.parametrize("no_ack", [False, True])
@pytest.mark.parametrize("max_priority", [None, 5])
def test_a_handler_that_raises_loses_no_other_message(connect, name, max_priority, no_ack):
    connection, queue, raised = connect(), Queue(name, max_priority=max_priority), []
    publish(connection, queue, 10)

    def handler(message):
        raised.append(message.payload)
        raise KeyError

    consumer = connection.Consumer([queue], on_message=handler, no_ack=no_ack)
    with pytest.raises(KeyError), consumer:
        connection.drain_events(timeout=60)
    connection.close()
    owed = [number for number in range(10) if not (no_ack and number in raised)]
    assert sorted(drain(connect(), queue, len(owed))) == owed


@pytest.mark.parametrize(("each_time", "prefetch"), [(1, None), (1, 8), (5, None), (20, 8)])
def test_a_consumer_that_cancels_and_resumes_keeps_the_order(connect, name, each_time, prefetch):
    connection = connect()
    publish(connection, Queue(name), 200)
    connection.default_channel.basic_qos(0, prefetch or 0, False)
    got = [n for _ in range(200 // each_time) for n in drain(connection, Queue(name), each_time)]
    assert got == list(range(200))


def test_connections_that_each_take_one_message_keep_the_order(connect, name):
    publish(connect(), Queue(name), 20)
    for number in range(20):
        connection = connect()
        assert drain(connection, Queue(name), 1) == [number]
        connection.close()


def test_a_cancelled_consumer_s_messages_go_to_others_while_it_stays_connected(connect, name):
    first, got = connect(), []
    publish(first, Queue(name), 10)
    with first.Consumer([Queue(name)], on_message=got.append):
        while len(got) < 4:
            first.drain_events(timeout=60)
    assert sorted(drain(connect(), Queue(name), 6)) == list(range(4, 10))


@pytest.mark.parametrize("other", ["US.{}", "{}", "{}_"])
@pytest.mark.parametrize("ours", [0, 2, 4])
def test_queues_whose_names_the_server_trims_alike_have_their_own_sizes(connect, name, other, ours):
    queues = [Queue(f"EU.{name}"), Queue(other.format(name))]
    publish(connect(), queues[0], ours)
    publish(connect(), queues[1], 5)
    sizes = [each(connect()).queue_declare(passive=True).message_count for each in queues]
    assert sizes == [ours, 5]
    assert drain(connect(), queues[1], 5) == list(range(5))


def test_what_a_polling_read_has_asked_for_is_not_handed_back_under_it(connect, name, monkeypatch):
    publish(connection := connect(), Queue(name), 10)
    timings.pause, give_up = 0, Receiver.give_up

    def give_up_late(receiver, channel):
        """Wake only after the keeper has had a look at what is parked."""
        if receiver.report()[1]:
            receiver._keeper.chores.append((looked := threading.Event()).set)
            assert looked.wait(60)
        return give_up(receiver, channel)

    queue = Queue(name)(connection)
    got = [queue.get(no_ack=True).payload]
    with monkeypatch.context() as patch:
        patch.setattr(Receiver, "give_up", give_up_late)
        got.append(queue.get(no_ack=True).payload)
    got += [each.payload for each in iter(lambda: queue.get(no_ack=True), None)]
    assert got == list(range(10))


def test_threads_do_not_multiply_with_queues_and_end_with_the_connection(connect, name):
    def ours():
        return {each for each in threading.enumerate() if each.name.startswith("kubemq-")}

    publish(connect(), Queue(name), 1)
    stop_standbys()
    started = []
    for count in (1, 6):
        connection = connect()
        queues = [Queue(f"{name}.{count}.{n}", max_priority=10) for n in range(count)]
        connection.default_channel.list_bindings()  # The process follows the registry from now on.
        for queue in queues:
            publish(connection, queue, 1)
        before = ours()
        connection.Consumer(queues, on_message=lambda message: message.ack()).consume()
        for _ in queues:
            connection.drain_events(timeout=60)
        started.append(ours() - before)
        connection.close()
        assert [each.name for each in started[-1] if each.is_alive()] == []
    assert len(started[0]) == len(started[1]) > 0


def test_a_subscription_reports_a_callback_that_raises(kubemq_url, name):
    client, errors, told = Client(Settings.read(kubemq_url, {})), [], threading.Event()
    subscription = client.subscribe(
        name, lambda event: {}[event.id], lambda error: (errors.append(error), told.set())
    )
    client.publish(Message(name, b"x"))
    assert told.wait(60)
    assert isinstance(errors[0], ConnectionFailed)
    assert isinstance(errors[0].__cause__, KeyError)
    subscription.close()
