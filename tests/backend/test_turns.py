"""A consumer that is alone keeps its turn, which tasks that store results depend on."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from kombu import Connection, Queue

from kubemq_celery._store import turn


def test_a_consumer_that_was_alone_lets_a_newcomer_in(
    kubemq_url, kubemq_prefix, kubemq_broker, monkeypatch
):
    monkeypatch.setattr(turn, "_LOST_AFTER", 600)  # Or the newcomer would make a token of its own.
    queue, seen, done = Queue(f"{kubemq_prefix}q"), [], threading.Event()

    def consume(name):
        def note(body, message):
            seen.append((name, body))
            message.ack()

        with Connection(kubemq_url) as connection, connection.Consumer(queue, callbacks=[note]):
            while not done.is_set():
                with contextlib.suppress(TimeoutError):
                    connection.drain_events(timeout=0.05)

    with Connection(kubemq_url) as connection, ThreadPoolExecutor() as pool:
        producer, sent = connection.Producer(), 0
        consumers = [pool.submit(consume, "first")]
        try:
            # The queue is never quiet for long enough that the first has to give up its turn.
            while sent < 1000 and sum(name == "second" for name, _ in seen) < 5:
                producer.publish(sent, routing_key=queue.name, declare=[queue])
                sent += 1
                kubemq_broker.wait_for(lambda sent=sent: len(seen) >= sent)
                if sent == 30:
                    consumers.append(pool.submit(consume, "second"))
        finally:
            done.set()
    assert [each.result() for each in consumers] == [None, None]
    assert sent < 1000
    assert [body for _, body in seen] == list(range(sent))
