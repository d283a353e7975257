"""Tasks from a producer to real workers and back."""

import pytest
from kombu import Connection, Queue

from kubemq_celery.utils import sanitize_queue_name
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.timings import timings
from tests.support.proxy import Proxy, delaying


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_task_gives_its_result(deployment, pool):
    deployment.configure(result_backend=deployment.url)
    worker = deployment.worker(pool=pool)
    assert deployment.send("add", 4, 6).get(timeout=30) == 10
    assert worker.stop() == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_late_acks_flow_with_a_prefetch_of_one(deployment, pool):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    for key in range(100):
        deployment.send("work", key)
    deployment.worker(pool=pool, concurrency=1)
    deployment.wait_for_count(100)
    assert deployment.ran() == list(range(100))


def test_one_worker_serves_twelve_queues(deployment):
    queues = [deployment.name(f"q{number}") for number in range(12)]
    deployment.worker("-Q", ",".join(queues))
    for count, queue in enumerate(queues * 2, 1):
        deployment.send("work", queue, queue=queue)
        deployment.wait_for_count(count)
    assert deployment.ran() == queues * 2


def test_awkward_names_are_distinct_working_queues(deployment):
    names = ["заказы", "отчёты", "emails:high", "emailshigh", "x" * 300]
    queues = [deployment.name(name) for name in names]
    for count, queue in enumerate(queues, 1):
        for _ in range(count):
            deployment.send("work", queue, queue=queue)
    assert [deployment.size(queue) for queue in queues] == [1, 2, 3, 4, 5]
    deployment.worker(task_queues=[Queue(queue, routing_key=queue) for queue in queues])
    deployment.wait_for_count(15)
    assert [deployment.ran().count(queue) for queue in queues] == [1, 2, 3, 4, 5]


def test_three_workers_share_a_backlog_once_each_and_in_order(deployment):
    deployment.configure(task_acks_late=True)
    workers = deployment.workers(3, "-Q", deployment.name("idle"), pool="solo")
    for key in range(600):
        deployment.send("work", key, 0.02)
    deployment.app.control.add_consumer(deployment.queue)
    deployment.wait_for_count(600)
    assert [worker.stop() for worker in workers] == [0, 0, 0]
    assert sorted(deployment.ran("start")) == list(range(600))
    for worker in workers:
        taken = [each["key"] for each in deployment.entries() if each["worker"] == worker.name]
        assert taken and taken == sorted(taken)


def test_a_long_task_strands_no_others(deployment, tmp_path):
    deployment.configure(task_acks_late=True)
    deployment.workers(3)
    deployment.send("work", "long", 0, str(tmp_path / "gate"))
    for key in range(149):
        deployment.send("work", key, 0.1)
    deployment.wait_for_count(149)
    assert sorted(deployment.ran()) == list(range(149))
    (tmp_path / "gate").touch()
    assert deployment.wait_for_count(150)[-1]["key"] == "long"


def test_prefetch_is_one_limit_over_all_queues(deployment, tmp_path):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    queues = [deployment.name(f"q{number}") for number in range(4)]
    options = ("-Q", ",".join(queues))
    busy = deployment.worker(*options, concurrency=1)
    for queue in queues:
        deployment.send("work", queue, 0, str(tmp_path / "gate"), queue=queue)
    deployment.wait_for_count(1, "start")
    deployment.worker(*options, concurrency=3)
    started = deployment.wait_for_count(4, "start")
    assert [entry["worker"] for entry in started].count(busy.name) == 1


def test_a_worker_that_was_racing_keeps_only_its_prefetch_when_tasks_turn_slow(
    deployment, tmp_path
):
    deployment.configure(task_acks_late=True)
    for key in range(400):
        deployment.send("work", key, 0, str(tmp_path / "gate") if key >= 300 else None)
    deployment.worker()
    deployment.wait_for_count(302, "start")
    deployment.wait_for(lambda: deployment.size() == 100 - 8)
    deployment.worker(concurrency=1)
    assert deployment.wait_for_count(303, "start")[-1]["key"] == 308
    (tmp_path / "gate").touch()
    deployment.wait_for_count(400)
    assert sorted(deployment.ran("start")) == list(range(400))


def test_a_lone_worker_that_has_handed_back_its_reserve_asks_for_more(deployment, tmp_path):
    """With no heartbeats, no other message comes to make it look."""
    deployment.configure(task_acks_late=True)
    for key in range(400):
        deployment.send("work", key, 0, str(tmp_path / "gate") if key == 300 else None)
    deployment.worker("--without-heartbeat", "--without-gossip", concurrency=1)
    deployment.wait_for_count(301, "start")
    deployment.wait_for(lambda: deployment.size() == 100 - 4)
    (tmp_path / "gate").touch()
    deployment.wait_for_count(400, timeout=20)
    assert deployment.ran("start") == list(range(400))


def test_a_lone_worker_keeps_the_order_while_it_races_and_stalls_by_turns(deployment):
    deployment.configure(task_acks_late=True)
    for key in range(500):
        deployment.send("work", key, 0.5 if key % 160 in (99, 129, 159) else 0)
    deployment.worker(concurrency=1)
    deployment.wait_for_count(500)
    assert deployment.ran("start") == list(range(500))


def test_workers_that_race_for_bursts_run_each_task_once_and_leave_nothing(deployment):
    workers = deployment.workers(3)
    for total in range(100, 501, 100):
        for key in range(total - 100, total):
            deployment.send("work", key)
        deployment.wait_for_count(total)
    deployment.wait_for(lambda: deployment.size() == 0)
    assert sorted(deployment.ran("start")) == list(range(500))
    assert not any("envelope" in each.log or "broker lost" in each.log for each in workers)


def test_a_task_on_the_wire_is_the_envelope_with_a_priority_tag(deployment):
    result = deployment.send("add", 1, 2, priority=3)
    client = Client(Settings.read(deployment.url, {}))
    (message,) = client.peek(sanitize_queue_name(deployment.queue))
    assert message.tags["priority"] == "3"
    assert f'"id": "{result.id}"' in message.body.decode()


def test_rpc_results_and_states(deployment, tmp_path):
    deployment.configure(result_backend="rpc://", task_track_started=True)
    deployment.worker()
    result = deployment.send("work", "key", 0, str(tmp_path / "gate"))
    deployment.wait_for(lambda: result.state == "STARTED")
    (tmp_path / "gate").touch()
    assert result.get(timeout=30) == "key"
    assert [deployment.send("add", n, n).get(timeout=30) for n in range(5)] == [0, 2, 4, 6, 8]


def test_beat_sends_periodic_tasks(deployment, tmp_path):
    schedule = {"tick": {"task": "work", "schedule": 0.5, "args": ["tick"]}}
    deployment.celery("beat", "-s", str(tmp_path / "schedule"), beat_schedule=schedule)
    deployment.worker()
    assert {entry["key"] for entry in deployment.wait_for_count(3)} == {"tick"}


def test_rpc_state_is_read_while_the_result_consumer_is_idle(deployment):
    deployment.configure(result_backend="rpc://")
    deployment.worker(pool="solo")
    assert [deployment.send("add", n, 0).get(timeout=30) for n in range(10)] == list(range(10))
    result = deployment.send("add", 1, 2)
    deployment.wait_for(result.ready)
    assert result.result == 3


def test_rpc_results_survive_a_dropped_connection(deployment, kubemq_address, tmp_path):
    deployment.worker(pool="solo", result_backend="rpc://")
    with Proxy(kubemq_address) as proxy:
        deployment.configure(broker_url=proxy.url, result_backend="rpc://")
        result = deployment.send("work", "key", 0, str(tmp_path / "gate"))
        deployment.wait_for_count(1, "start")
        proxy.drop()
        (tmp_path / "gate").touch()
        assert result.get(timeout=30) == "key"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_task_that_blocks_a_gevent_worker_starts_once(deployment, workers):
    deployment.configure(task_acks_late=True)
    started = deployment.workers(workers, pool="gevent")
    keys = range(8)
    for key in keys:
        deployment.send("spin", key, 2 * timings.silence if key % 4 == 3 else 0)
    deployment.wait_for_count(len(keys))
    deployment.wait_for(lambda: deployment.counts()[1:3] == (0, 0))
    assert [worker.stop() for worker in started] == [0] * workers
    assert sorted(deployment.ran("start")) == list(keys)


def test_a_prefetch_multiplier_of_one_is_never_exceeded(deployment, tmp_path):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    for key in range(300):
        deployment.send("work", key, 0, str(tmp_path / "gate") if key >= 200 else None)
    deployment.worker()
    deployment.wait_for_count(202, "start")
    assert deployment.wait_for(lambda: deployment.counts().held) == 2


def test_a_far_consumer_gets_a_message_from_under_many_empty_priority_levels(deployment):
    queue = Queue(deployment.name("far"), max_priority=9)
    with Connection(deployment.url) as near:
        for priority in range(10):
            near.Producer().publish(
                priority, routing_key=queue.name, declare=[queue], priority=priority
            )
        for _ in range(9):
            queue(near).get().ack()
    slowly = delaying(deployment.url.split("://")[1], 0.02)
    with slowly as address, Connection(f"kubemq://{address}") as far:
        assert queue(far).get(no_ack=True).payload == 0
