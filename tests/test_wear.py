"""What is kept on the server, and in a process, does not grow with starts, probes or time."""

import gc
import multiprocessing
import threading
import uuid
from collections import Counter

import pytest
from kombu import Connection, Queue

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.events import store_client_id
from kubemq_celery_common.settings import Settings
from tests.support.deployment import after, sized
from tests.support.isolation import stop_standbys
from tests.support.probe import publish_and_ping
from tests.support.proxy import Proxy


def consumer_start(deployment, proxy):
    queues = [Queue(deployment.name(f"q{number}")) for number in range(3)]
    with Connection(deployment.url) as connection:
        connection.Producer().publish(1, routing_key=queues[0].name, declare=queues)
        with connection.Consumer(queues, on_message=lambda message: message.ack()):
            connection.drain_events(timeout=30)


def reconnect(deployment, proxy):
    queue = Queue(deployment.name("reconnecting"))
    with Connection(proxy.url) as connection, pytest.raises(ConnectionFailed):
        connection.Producer().publish(1, routing_key=queue.name, declare=[queue], retry=True)
        connection.Consumer([queue], on_message=lambda message: message.ack()).consume()
        connection.drain_events(timeout=30)
        proxy.drop()
        while True:
            connection.drain_events(timeout=30)


def probe(deployment, proxy):
    """This process may be running the broker, so the probe is forked from another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([publish_and_ping.__module__])
    (process := context.Process(target=publish_and_ping, args=[deployment.config])).start()
    process.join()
    assert process.exitcode == 0


def temporary_queue(deployment, proxy):
    reply = Queue(f"reply-{uuid.uuid4()}", auto_delete=True, exclusive=True)
    with Connection(deployment.url) as caller, Connection(deployment.url) as callee:
        got = []
        with caller.Consumer([reply], on_message=got.append, no_ack=True):
            callee.Producer().publish("in time", routing_key=reply.name, correlation_id="1")
            caller.drain_events(timeout=30)
    with Connection(deployment.url) as callee:
        callee.Producer().publish("too late", routing_key=reply.name, correlation_id="1")
    assert [each.payload for each in got] == ["in time"]


def wear(broker):
    return set(broker.stored_channels()), set(broker.metric_series())


@sized("rounds", 20, 1000)
@pytest.mark.parametrize("play", [consumer_start, reconnect, probe, temporary_queue])
@pytest.mark.timeout(1800)
def test_the_server_s_files_and_metric_series_stay_level(deployment, own_broker, play, rounds):
    # With no worker, this process would do the upkeep after a minute, from a second seat.
    deployment.worker("-l", "warning", pool="solo")
    warm_up = min(rounds // 2, 50)
    for key in range(rounds):  # If the rounds are enough for a sweep, it is not to be the first.
        deployment.send("work", key)
    deployment.wait_for_count(rounds)
    with Proxy(own_broker.address) as proxy:
        for _ in range(warm_up):
            play(deployment, proxy)
        channels, series = wear(own_broker)
        for _ in range(rounds - warm_up):
            play(deployment, proxy)
    channels_after, series_after = wear(own_broker)
    print(f"{len(channels)} channels, then {len(channels_after)};", end=" ")
    print(f"{len(series)} series, then {len(series_after)}")
    assert channels_after == channels
    # Any round may be the first in which a process lasts a second and hears bulletins, or in which
    # it reconnects before the server has freed its ID. It takes turns with three, beside the
    # worker's, and then needs the next.
    pool = tuple(store_client_id(Settings.read(deployment.url, {}), n) for n in range(5))
    # The worker's maintenance also asks for the list of channels, once, at a time of its own.
    fixed = ("kombu.bulletin", "kubemq.cluster.internal.requests")
    new = [each for each in series_after - series if each.channel not in fixed]
    assert [each for each in new if not each.client_id.startswith(pool)] == []


def test_rpc_with_a_thread_for_each_request_keeps_no_thread_or_channel(deployment, own_broker):
    deployment.configure(result_backend="rpc://")
    deployment.worker(pool="solo")
    answers, release = [], threading.Event()

    def ask(number, done):
        answers.append(deployment.send("add", number, 0).get(timeout=30))
        done.set()
        release.wait()  # While it lives, no other thread has its ID, and so its reply queue.

    def ours():
        return sum(each.name.startswith("kubemq-") for each in threading.enumerate())

    for number in range(20):
        threading.Thread(target=ask, args=[number, done := threading.Event()]).start()
        assert done.wait(60)
        if number == 2:
            stop_standbys()
            threads, channels = ours(), own_broker.stored_channels()
    try:
        deployment.wait_for(lambda: ours() <= threads)
    finally:
        release.set()
    assert answers == list(range(20))
    assert own_broker.stored_channels() == channels


def test_a_connection_that_is_dropped_unclosed_ends_its_threads_and_hands_back(deployment):
    deployment.send("add", 1, 2)
    connection, before = Connection(deployment.url), set(threading.enumerate())
    assert connection.SimpleQueue(deployment.queue).get(timeout=30)
    started = [
        e
        for e in set(threading.enumerate()) - before
        if e.name in ("kubemq-beat", "kubemq-journal")
    ]
    del connection
    deployment.wait_for(lambda: gc.collect() >= 0 and not any(each.is_alive() for each in started))
    assert len(started) == 2
    deployment.wait_for_size(1)


@pytest.mark.kubemq(profile="community")
def test_a_held_task_is_stored_twice_however_long_it_is_held(deployment, own_broker, tmp_path):
    deployment.configure(task_acks_late=True)
    deployment.worker(pool="threads", concurrency=8)
    for key in range(4):
        deployment.send("work", key, 0, str(tmp_path / "gate"), headers={"padding": "x" * 10**5})
    for key in range(4, 504):
        deployment.send("work", key)
    deployment.wait_for_count(500)
    deployment.wait_for(after(1))
    stored = Counter({each.Name: each.Bytes for each in own_broker._queues()})
    # The small tasks, the notes and the pads add less than this.
    assert stored["kombu.journal.0"] < stored[deployment.queue] + 4 * 10**5 / 2
