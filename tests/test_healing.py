"""Workers get past the dead readers that a crash of the server leaves, with no ``repair``."""

import pytest

from kubemq_celery._commands.connecting import connect
from kubemq_celery._model.records import Record
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import pad
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.timings import timings
from tests.support.commands import ask, problems
from tests.support.deployment import after
from tests.support.holder import holding

#: A real server's dead take keeps what it has for two minutes.
DEAD_READS = [
    "peek",
    pytest.param("take", marks=pytest.mark.kubemq(only="fake", dead_take_seconds=3)),
    pytest.param("take", marks=pytest.mark.slow, id="real take"),
]


def crash_during(read, broker, channel):
    """Kill the server while a read is open, and after a message has flushed that to its disk."""
    client = Client(Settings.read(broker.url, {}))
    timings.dead_take = broker._settings.dead_take_seconds * 1.125
    if read == "peek":
        client.start_peek(channel, 90)
    else:
        client.start_take(channel, 90, lambda: None)
    broker.wait_for(after(0.2))  # Nothing tells that the server has begun a read.
    client.send(pad(channel))
    broker.restart(kill=True)


@pytest.mark.parametrize("read", DEAD_READS)
def test_a_queue_with_a_dead_reader_runs_every_task_once(deployment, own_broker, read):
    deployment.configure(task_acks_late=True)
    crash_during(read, own_broker, deployment.queue)
    for key in range(150):
        deployment.send("work", key)
    first = deployment.worker()
    deployment.wait_for(lambda: len(deployment.ran()) >= 150, 400)
    assert "hides messages of" in first.log
    assert ("stranded", "warning") in problems(ask(deployment, "doctor"))

    # The next worker goes on with the salvage, and a producer that knows of no forward is served.
    second = deployment.worker()
    assert first.stop() == 0
    deployment.script("work.delay('brief')")
    deployment.send("work", "lasting")
    deployment.wait_for(lambda: len(deployment.ran()) >= 152, 400)
    assert second.stop() == 0
    assert sorted(deployment.ran("start"), key=str) == sorted(
        [*range(150), "brief", "lasting"], key=str
    )


@pytest.mark.parametrize("read", DEAD_READS)
def test_a_journal_with_a_dead_reader_gives_back_what_was_not_settled(
    deployment, own_broker, tmp_path, read
):
    crash_during(read, own_broker, "kombu.journal.0")
    deployment.configure(task_acks_late=True)
    victim = deployment.worker(pool="solo")
    for key in range(3):
        deployment.send("work", key, 0, str(tmp_path / "gate"))
    deployment.wait_for_count(1, "start")
    victim.kill()
    (tmp_path / "gate").touch()
    deployment.worker(pool="solo")
    deployment.wait_for(lambda: set(deployment.ran()) == {0, 1, 2}, 400)
    assert connect(deployment.app).registry.one("retired", "kombu.journal.0")


def test_a_rung_with_a_dead_reader_still_lets_its_tasks_down(deployment, own_broker):
    crash_during("peek", own_broker, f"kombu.delay.{deployment.queue}.0")
    for key in range(5):
        deployment.send("work", key, countdown=6)
    deployment.worker(pool="solo")
    assert sorted(entry["key"] for entry in deployment.wait_for_count(5)) == list(range(5))


def test_a_queue_returns_to_its_own_channel_once_another_client_lets_go(deployment, own_broker):
    deployment.send("work", "held")
    with holding(own_broker.address, deployment.queue):
        worker = deployment.worker(pool="solo")
        deployment.wait_for(lambda: "hides messages of" in worker.log)
        deployment.send("work", "meanwhile")
        deployment.wait_for_count(1)
    deployment.wait_for(lambda: "is in use again" in worker.log)
    deployment.send("work", "afterwards")
    deployment.wait_for_count(3)
    assert worker.stop() == 0
    assert deployment.ran("start") == ["meanwhile", "held", "afterwards"]
    assert connect(deployment.app).registry.locate(deployment.queue) == deployment.queue


def test_an_error_in_maintenance_leaves_the_worker_connected(deployment, own_broker):
    worker = deployment.worker(pool="solo", broker_transport_options={"max_send_size": 10_000})
    server, rung = connect(deployment.app), "kombu.delay.other.0"
    server.client.send(Message(rung, b"too large for the worker to move" * 1000))
    server.registry.put(Record("uses", "other", (rung,)))
    deployment.wait_for(lambda: "scheduler failed and will be tried again" in worker.log)
    deployment.send("work", "key")
    deployment.wait_for_count(1)
    assert "broker lost" not in worker.log
