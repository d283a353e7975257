"""Nothing ages out while there is upkeep, and what does without it is reported."""

import re

import pytest
from kombu import Queue

from kubemq_celery._commands.connecting import connect
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.timings import timings
from tests.support.commands import ask, problems
from tests.support.deployment import after
from tests.support.isolation import stop_lasting_threads, stop_standbys
from tests.support.proxy import Proxy


def brief(setting, seconds):
    """A real server counts in minutes, so it gets the slow form of a test."""
    return pytest.mark.parametrize(
        "seconds",
        [
            pytest.param(seconds, marks=pytest.mark.kubemq(only="fake", **{setting: seconds})),
            pytest.param(60, marks=[pytest.mark.slow, pytest.mark.kubemq(**{setting: 60})]),
        ],
    )


def keys_on(deployment, queue, count):
    """Take all that a queue has, highest priority first. It must have at least `count`."""
    with deployment.app.connection_for_read() as connection:
        # One `get` for each could take longer than the retention.
        messages = []
        with connection.Consumer([Queue(queue)], on_message=messages.append, no_ack=True):
            while len(messages) < count:
                connection.drain_events(timeout=60)
        messages += iter(lambda: Queue(queue)(connection).get(no_ack=True), None)
        return [message.decode()[0][0] for message in messages]


@brief("retention_seconds", 18)
@pytest.mark.parametrize("keeper", ["workers", "upkeep", "a producer"])
def test_an_unserved_queue_outlasts_the_retention_in_order(deployment, keeper, seconds):
    unserved, bare, dead = map(deployment.name, ("unserved", "bare", "dead"))
    deployment.configure(broker_transport_options={"server_retention": seconds})
    if keeper == "workers":
        keepers = deployment.workers(2, pool="solo")
    elif keeper == "a producer":
        keepers = []
    else:
        keepers = [deployment.celery("kubemq", "upkeep")]
        deployment.wait_for(lambda: "Looking after" in keepers[0].log)

    # Those that keep it know neither these queues nor the dead-letter queue.
    options = {"server_retention": seconds, "dead_letter_queue": dead}
    deployment.configure(broker_transport_options=options, task_queue_max_priority=3)
    for key in range(81):
        deployment.send("work", key, queue=unserved, priority=key // 80)
    deployment.send("work", "letter", queue=(rejecting := deployment.name("rejecting")))
    with deployment.app.connection_for_read() as connection:
        Queue(rejecting)(connection).get().reject()
        task = {"task": "work", "id": "id"}
        connection.Producer().publish([["undeclared"], {}, {}], routing_key=bare, headers=task)
    deployment.wait_for(after(seconds * 1.5), timeout=seconds * 2)
    assert [keys_on(deployment, each, 1) for each in (bare, dead)] == [["undeclared"], ["letter"]]
    # A round that is cut short leaves the order to whoever resumes it.
    registry = connect(deployment.app).registry
    record = registry.one("renewal", unserved)
    deployment.wait_for(
        lambda: (now := registry.one("renewal", unserved)) != record and not now.fields[2]
    )

    assert [each.stop() for each in keepers] == [0] * len(keepers)
    stop_standbys()
    assert "deleted" not in deployment.logs()
    assert keys_on(deployment, unserved, 81) == [80, *range(80)]


def test_upkeep_once_renews_recovers_and_moves_what_is_due(deployment, own_broker, tmp_path):
    deployment.configure(task_acks_late=True)
    deployment.send("work", "orphan", 0, str(tmp_path / "gate"))
    worker = deployment.worker(pool="solo")
    deployment.wait_for_count(1, "start")
    deployment.wait_for(lambda: deployment.size() == 0)  # The take, too, has reached the server.
    worker.kill()
    deployment.send("work", "scheduled", countdown=5)
    for key in range(3):
        deployment.send("work", key, queue=(old := deployment.name("old")))
    deployment.wait_for(after(4.3))

    options = {"server_retention": 12}
    assert deployment.run("kubemq", "upkeep", "--once", broker_transport_options=options)[0] == 0
    assert Client(Settings.read(deployment.url, {})).peek(old)[0].sequence > 3
    assert keys_on(deployment, old, 3) == [0, 1, 2]
    assert sorted(keys_on(deployment, deployment.queue, 2)) == ["orphan", "scheduled"]


def kill_a_worker_with_a_task(deployment):
    worker = deployment.worker(pool="solo", task_acks_late=True)
    deployment.send("work", "orphan", 0, str(deployment.folder / "gate"))
    deployment.wait_for_count(1, "start")
    deployment.wait_for_size(0)
    worker.kill()


def test_a_new_producer_that_hears_of_no_leader_rescues_a_dead_worker_s_task(
    deployment, own_broker
):
    kill_a_worker_with_a_task(deployment)
    stop_lasting_threads()
    timings.no_leader = 0
    with deployment.app.connection_for_write() as connection:
        deployment.send("work", "new", connection=connection)
        deployment.wait_for_size(2)


def test_upkeep_once_rescues_across_a_link_that_is_slower_than_its_beat(deployment, own_broker):
    kill_a_worker_with_a_task(deployment)
    timings.beat = 0.02
    with Proxy(own_broker.address, delay=timings.beat * 0.6) as proxy:
        status, output = deployment.run("kubemq", "upkeep", "--once", broker_url=proxy.url)
    assert status == 0, output
    deployment.wait_for_size(1)


def test_upkeep_goes_on_after_a_restart_of_the_server(deployment, own_broker):
    upkeep = deployment.celery("kubemq", "upkeep")
    deployment.wait_for(lambda: "Looking after" in upkeep.log)
    own_broker.restart()
    deployment.wait_for(lambda: upkeep.log.count("Looking after") == 2)
    deployment.send("work", "key", countdown=5)
    deployment.wait_for(deployment.size)
    assert upkeep.stop() == 0


@brief("retention_seconds", 5)
@pytest.mark.parametrize("first", ["doctor", "worker"])
def test_tasks_that_aged_out_are_counted_and_explained(deployment, own_broker, first, seconds):
    deployment.send("work", "taken in time")
    assert keys_on(deployment, deployment.queue, 1) == ["taken in time"]
    deployment.script("for key in range(25): work.delay(key)")
    client = Client(Settings.read(deployment.url, {}))
    deployment.wait_for(
        lambda: not client.depths([deployment.queue])[deployment.queue].waiting, 120
    )

    def is_counted(report):
        """With no QueuesInfo, it is a bound, as the last reader's record has aged out too."""
        bound = re.search(r"deleted up to (\d+) unread", report)
        is_bounded = own_broker.profile == "current" and bound and int(bound[1]) >= 25
        return is_bounded or "deleted 25 unread" in report

    def doctor():
        (found,) = (each for each in ask(deployment, "doctor") if "unread" in each["detail"])
        assert is_counted(found["detail"])
        assert found["remedy"].startswith("They outlasted its STORE_MAX_RETENTION")

    def worker():
        started = deployment.worker(pool="solo")
        deployment.wait_for(lambda: is_counted(started.log))
        assert "outlasted its STORE_MAX_RETENTION" in started.log

    for check in (doctor,) if first == "doctor" else (worker, doctor):
        check()
        deployment.wait_for(lambda: deployment.size() == 0)


def test_doctor_compares_the_retentions_of_live_workers(deployment, own_broker):
    week = {"broker_transport_options": {"server_retention": "604800"}}
    worker = deployment.worker(pool="solo", **week)
    deployment.send("work", "key")
    deployment.wait_for_count(1)
    assert problems(ask(deployment, "doctor")) == [("workers", "warning")]
    assert problems(ask(deployment, "doctor", **week)) == []
    worker.kill()
    assert problems(ask(deployment, "doctor", **week)) == [("workers", "warning")]
