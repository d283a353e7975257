"""Exchanges, priorities and expiry, with the worker and the producer in separate processes."""

import time

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from kubemq_celery_common import Refused
from tests.support.deployment import after


@pytest.mark.parametrize(
    ("kind", "bound", "sent"),
    [("direct", "eu", "eu"), ("topic", "order.#", "order.eu.new"), ("fanout", "", "any")],
)
def test_a_binding_of_a_stopped_worker_routes_another_process_s_task(deployment, kind, bound, sent):
    exchange = deployment.name("orders")
    queues = [Queue(deployment.name("bound"), Exchange(exchange, kind), bound)]
    deployment.worker(task_queues=queues).stop()
    deployment.send("work", "routed", exchange=exchange, routing_key=sent)
    deployment.worker(task_queues=queues)
    assert deployment.wait_for_count(1)[0]["key"] == "routed"


@pytest.mark.kubemq(only="fake", retention_seconds=3)
def test_a_binding_outlives_the_server_s_retention(deployment):
    deployment.configure(broker_transport_options={"server_retention": 3})
    exchange = Exchange(deployment.name("orders"), "topic")
    deployment.worker(task_queues=[Queue(deployment.name("bound"), exchange, "a.*")])
    later = time.time() + 7
    deployment.wait_for(lambda: time.time() > later)
    deployment.send("work", "routed", exchange=exchange.name, routing_key="a.b")
    assert deployment.wait_for_count(1)[0]["key"] == "routed"


def test_an_unroutable_task_raises(deployment):
    with pytest.raises(Refused, match=r"No queue is bound to exchange .* 'nowhere'"):
        deployment.send("add", 1, 2, exchange=deployment.name("orders"), routing_key="nowhere")


def test_a_broadcast_runs_once_on_each_worker(deployment):
    name = deployment.name("everyone")
    workers = [deployment.worker(task_queues=[Broadcast(name)], wait=False) for _ in range(3)]
    for worker in workers:
        worker.wait_ready()
    deployment.configure(task_queues=[Broadcast(name)])
    for key in ("first", "second"):
        deployment.send("work", key, queue=name)
    ran = sorted((entry["worker"], entry["key"]) for entry in deployment.wait_for_count(6))
    assert ran == [(worker.name, key) for worker in workers for key in ("first", "second")]


@pytest.mark.parametrize("declared_by", ["both", "worker", "producer"])
def test_a_higher_priority_runs_first(deployment, declared_by, tmp_path):
    priorities = {"task_queue_max_priority": 10}
    on_worker = {} if declared_by == "producer" else priorities
    if declared_by == "worker":
        deployment.worker(**on_worker).stop()
    producer = deployment.new_app(**({} if declared_by == "worker" else priorities))
    for key in range(20):
        producer.send_task("work", [key], priority=0)
    producer.send_task("work", ["middle"], priority=5)
    producer.send_task("work", ["urgent"], priority=9)
    deployment.wait_for_size(22)
    deployment.worker(concurrency=1, **on_worker)
    deployment.wait_for_count(22)
    assert deployment.ran() == ["urgent", "middle", *range(20)]


def test_a_priority_overtakes_the_backlog_of_a_busy_worker(deployment):
    deployment.configure(task_queue_max_priority=9, worker_prefetch_multiplier=1)
    deployment.configure(task_acks_late=True)
    deployment.worker(concurrency=1)
    for key in range(20):
        deployment.send("work", key, 0.2)
    deployment.send("work", "urgent", priority=9)
    started_before = len(deployment.ran("start"))
    deployment.wait_for(lambda: "urgent" in deployment.ran())
    assert deployment.ran().index("urgent") - started_before < 3


def test_other_queues_keep_the_order_and_the_priority(deployment):
    for priority in (0, 9, 5):
        deployment.send("work", priority, priority=priority)
    deployment.worker(concurrency=1)
    started = deployment.wait_for_count(3, "start")
    assert [entry["priority"] for entry in started] == [0, 9, 5]


def test_a_task_past_its_expires_is_revoked(deployment):
    deployment.configure(result_backend=deployment.url)
    result = deployment.send("work", "late", expires=0.5)
    deployment.wait_for(after(0.5))
    deployment.worker()
    deployment.wait_for(lambda: result.state == "REVOKED")
    assert deployment.ran("start") == []
