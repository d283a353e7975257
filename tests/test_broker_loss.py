"""Brokers that are down, restart, fall silent or fail over."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu.exceptions import OperationalError

from kubemq_celery_common.timings import timings
from tests.support.events import listening
from tests.support.proxy import Proxy


def test_a_worker_waits_for_a_broker_that_is_down_at_start(deployment, own_broker):
    own_broker.stop()
    worker = deployment.worker(wait=False)
    deployment.wait_for(lambda: "Cannot connect" in worker.log)
    own_broker.start()
    deployment.send("work", "first")
    assert deployment.wait_for_count(1)[0]["key"] == "first"


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_everything_resumes_after_restarts(deployment, own_broker, pool):
    deployment.configure(result_backend=deployment.url)
    worker = deployment.worker("-E", pool=pool)
    later = deployment.name("later")
    waiting = deployment.send("add", 4, 6, queue=later)
    with ThreadPoolExecutor() as threads, listening(deployment.new_app()) as events:
        answer = threads.submit(waiting.get, timeout=120)
        for _ in range(2):
            own_broker.restart()
            assert deployment.new_app().send_task("add", [1, 2]).get(timeout=60) == 3
        deployment.wait_for(lambda: deployment.app.control.ping(limit=1))
        events.clear()
        deployment.wait_for(lambda: events)
        deployment.app.control.add_consumer(later)
        assert answer.result() == 10
        deployment.wait_for(lambda: any(each.get("uuid") == waiting.id for each in events))
    assert worker.stop() == 0


@pytest.mark.parametrize("kill", [False, True], ids=["sigterm", "sigkill"])
def test_reserved_and_scheduled_tasks_survive_a_restart(deployment, own_broker, tmp_path, kill):
    deployment.configure(task_acks_late=True)
    deployment.worker()
    deployment.send("work", "scheduled", countdown=6)
    for key in range(12):
        deployment.send("work", key, 0, str(tmp_path / "gate"))
    deployment.wait_for(lambda: deployment.size() == 4 and len(deployment.ran("start")) == 2)
    own_broker.restart(kill=kill)
    (tmp_path / "gate").touch()
    deployment.wait_for(lambda: set(deployment.ran()) == {"scheduled", *range(12)})


@pytest.mark.parametrize("successors", [1, 3])
def test_reserved_tasks_return_though_the_server_crashed_with_their_worker(
    deployment, own_broker, tmp_path, successors
):
    deployment.configure(task_acks_late=True)
    for key in range(12):
        deployment.send("work", key, 0, str(tmp_path / "gate"))
    victim = deployment.worker()
    deployment.wait_for(lambda: deployment.counts().held == 8)
    victim.kill()
    own_broker.restart(kill=True)
    (tmp_path / "gate").touch()
    deployment.workers(successors)
    deployment.wait_for(lambda: set(deployment.ran()) == set(range(12)))


def test_a_worker_goes_on_after_the_broker_lost_its_data(deployment, own_broker):
    deployment.worker()
    own_broker.restart(keep_data=False)
    deployment.send("work", "after")
    assert deployment.wait_for_count(1)[0]["key"] == "after"


def test_a_worker_whose_link_falls_silent_gets_its_reserved_tasks_back(
    deployment, kubemq_address, tmp_path
):
    """The server still has the old connection, so no other process could rescue them."""
    deployment.configure(task_acks_late=True)
    options = {"grpc_keepalive_time": 0.5, "grpc_keepalive_timeout": 3, "connection_timeout": 3}
    for key in range(6):
        deployment.send("work", key, 0, str(tmp_path / "gate") if key < 2 else None)
    with Proxy(kubemq_address) as proxy:
        worker = deployment.worker(broker_url=proxy.url, broker_transport_options=options)
        deployment.wait_for(lambda: deployment.counts().held == 6)
        proxy.silence(keep_open=True)
        deployment.wait_for(lambda: "Connection to broker lost" in worker.log)
        (tmp_path / "gate").touch()
        deployment.send("work", "after")
        deployment.wait_for(lambda: set(deployment.ran()) == {*range(6), "after"})
    assert all(deployment.ran("start").count(key) == 1 for key in range(2, 6))


def test_a_publish_to_a_dead_address_raises(deployment, dead_address):
    deployment.configure(broker_url=f"kubemq://{dead_address}")
    with pytest.raises(OperationalError, match=dead_address):
        deployment.send("add", 1, 2)


def test_a_publish_to_a_mute_address_raises(deployment):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        deployment.configure(
            broker_url=f"kubemq://127.0.0.1:{mute.getsockname()[1]}",
            broker_transport_options={"connection_timeout": 0.5},
        )
        with pytest.raises(OperationalError, match="did not answer"):
            deployment.send("add", 1, 2)


def test_a_publish_raises_while_the_broker_is_down_and_works_after(deployment, own_broker):
    deployment.send("add", 1, 2)
    own_broker.stop()
    with pytest.raises(OperationalError):
        deployment.send("add", 1, 2)
    own_broker.start()
    deployment.send("add", 1, 2)
    deployment.wait_for_size(2)


def test_workers_and_producers_fail_over(deployment, kubemq_address):
    with Proxy(kubemq_address) as first:
        deployment.configure(broker_url=f"{first.url};{deployment.url}")
        worker = deployment.worker()
        deployment.send("work", "before")
        deployment.wait_for_count(1)
    deployment.send("work", "after")
    deployment.wait_for(lambda: "after" in deployment.ran())
    assert f"Connected to {deployment.url}" in worker.log


@pytest.mark.kubemq(only="fake")
def test_a_stalled_server_makes_no_task_run_twice(deployment, kubemq_broker):
    deployment.configure(task_acks_late=True)
    deployment.workers(2, pool="solo")
    for key in range(200):
        deployment.send("work", key, 0.01)
    deployment.wait_for_count(20)
    with kubemq_broker.stall():
        time.sleep(2 * timings.silence)  # The length of the stall.
    deployment.wait_for_count(200)
    assert sorted(deployment.ran("start")) == list(range(200))
