"""The patches that no test of real workers is sure to catch, each on a real consumer of Celery's.

The others have such tests, beside those of the behaviour that they serve.
"""

import threading
import types

import pytest
from celery import Celery
from celery.utils.timer2 import Timer
from celery.worker.consumer import Consumer, Gossip, Mingle

from kubemq_celery._celery import patches


@pytest.fixture
def consumer(kubemq_url):
    with Celery(broker=kubemq_url, set_as_current=False) as app:
        jobs = {}
        pool = types.SimpleNamespace(
            num_processes=1,
            is_green=False,
            flush=jobs.clear,
            _pool=types.SimpleNamespace(_cache=jobs),
        )
        controller = types.SimpleNamespace(semaphore=None, state=None, use_eventloop=False)
        options = {"hostname": "w@test", "timer": Timer(), "pool": pool, "controller": controller}
        consumer = Consumer(print, app=app, worker_options={"without_gossip": True}, **options)
        with app.connection_for_read() as consumer.connection:
            consumer.connection.connect()
            yield consumer


def test_work_from_another_thread_wakes_the_consumer(consumer):
    patches.wake_on_call_soon(consumer)
    done = []
    threading.Thread(target=consumer.call_soon, args=[done.append, "ack"]).start()
    consumer.connection.drain_events(timeout=30)  # It would time out.
    consumer.perform_pending_operations()
    assert done == ["ack"]


def test_pending_acks_are_sent_before_a_shutdown(consumer):
    done = []
    consumer.shutdown = lambda: done.append("shutdown")
    patches.ack_before_shutdown(consumer)
    consumer.call_soon(done.append, "ack")
    consumer.shutdown()
    assert done == ["ack", "shutdown"]


def test_a_job_that_was_written_to_a_child_outlives_the_pool_s_flush(consumer):
    patches.keep_started_jobs_at_shutdown(consumer)
    jobs = consumer.pool._pool._cache
    jobs.update(written=types.SimpleNamespace(_write_to="child"), unwritten=object())
    consumer.blueprint.on_close()
    assert list(jobs) == ["written"]


@pytest.mark.parametrize("step", [Mingle, Gossip])
def test_celery_finds_mingle_and_gossip_to_be_supported(consumer, step):
    patches.allow_mingle_and_gossip()
    assert step.compatible_transport(step, consumer.app)
