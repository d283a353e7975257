"""Returning a dead worker's tasks, and never a live one's."""

import signal
import socket
import zlib
from collections import Counter

import pytest

from kubemq_celery._commands.connecting import connect
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from tests.support.deployment import sized, wait_until


@pytest.fixture
def gate(deployment, tmp_path):
    deployment.configure(task_acks_late=True)
    return tmp_path / "gate"


def holding(deployment, tasks, *arguments, **options):
    """Start a worker, and return it once it has that many tasks in its journal."""
    worker = deployment.worker(*arguments, **options)
    deployment.wait_for(lambda: deployment.counts().held == tasks)
    return worker


def test_a_short_retention_in_one_worker_does_not_cost_another_its_tasks(deployment, gate):
    deployment.send("work", "long", 0, str(gate))
    holding(deployment, 1)
    deployment.worker(broker_transport_options={"server_retention": 2})
    # Long enough for a rescue.
    deployment.send("work", "later", countdown=4)
    deployment.wait_for_count(1)
    assert deployment.ran("start") == ["long", "later"]


def test_large_tasks_return_though_no_reply_could_hold_them_all(deployment, gate):
    deployment.configure(broker_transport_options={"max_receive_size": 4 * 2**20})
    for key in range(8):
        deployment.send("work", key, 0, str(gate), headers={"padding": "x" * 10**6})
    holding(deployment, 8).kill()
    gate.touch()
    deployment.worker()
    assert sorted(entry["key"] for entry in deployment.wait_for_count(8)) == list(range(8))


def test_an_entry_that_cannot_be_resent_is_reported_and_holds_up_no_other(deployment, gate):
    ids = [
        deployment.send("work", key, 0, str(gate), headers={"padding": "x" * size}).id
        for key, size in enumerate([1, 1, 10**5, 1, 1, 1])
    ]
    holding(deployment, 6).kill()
    gate.touch()
    limited = deployment.worker(broker_transport_options={"max_send_size": 50_000})
    deployment.wait_for_count(5)
    deployment.send("work", "after another try", countdown=5)
    deployment.wait_for_count(6)
    assert limited.stop() == 0
    assert limited.log.count(f"message '{ids[2]}' stays on") == 1
    deployment.worker()
    deployment.wait_for_count(7)
    assert Counter(deployment.ran()) == Counter([*range(6), "after another try"])


def test_a_journal_of_several_pages_is_returned_without_what_was_settled(deployment, gate):
    for key in range(700):
        deployment.send("work", key, 0, None if key < 100 else str(gate))
    victim = deployment.worker(worker_prefetch_multiplier=400)
    deployment.wait_for(lambda: len(deployment.ran("start")) == 102 and deployment.size() == 0)
    deployment.app.control.ping(limit=1, timeout=30)
    victim.kill()
    gate.touch()
    successor = deployment.worker()
    deployment.wait_for(lambda: len(set(deployment.ran())) == 700)
    assert successor.stop() == 0
    # The notes of the last few may not have been written yet.
    assert {key for key, runs in Counter(deployment.ran()).items() if runs > 1} <= {*range(50, 100)}


@sized("many", 70, 300)
def test_the_tasks_of_many_queues_return_once_each(deployment, gate, many):
    queues = [deployment.name(f"q{number}") for number in range(many)]
    for queue in queues:
        deployment.send("work", queue, 0, str(gate), queue=queue)
    victim = deployment.worker("-Q", ",".join(queues), worker_prefetch_multiplier=150)
    received = lambda: victim.log.count("] received")  # noqa: E731
    wait_until(lambda: received() == many, progress=received, describe=deployment.logs)
    bystander = deployment.worker()
    victim.kill()
    gate.touch()
    deployment.wait_for(lambda: "Returned" in bystander.log)
    deployment.send("work", "meanwhile")
    deployment.wait_for_count(1)
    deployment.worker("-Q", ",".join(queues))
    deployment.wait_for_count(many + 1)
    assert sorted(deployment.ran()) == sorted(["meanwhile", *queues])


@pytest.mark.kubemq(profile="community")
def test_tasks_return_when_a_crashed_server_comes_back_under_another_name(
    deployment, own_broker, gate, monkeypatch
):
    for key in range(4):
        deployment.send("work", key, 0, str(gate))
    victim = holding(deployment, 4)
    if hasattr(own_broker, "advance"):
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    else:
        own_broker.stop(kill=True)
        (folder,) = (path.parent for path in own_broker.store.glob("*/clients.dat"))
        folder.rename(own_broker.store / "elsewhere")
        monkeypatch.setenv("HOST", "elsewhere")
    victim.signal(signal.SIGSTOP)
    own_broker.restart(kill=True)
    victim.kill()
    gate.touch()
    deployment.worker()
    assert connect(deployment.app).client.ping().host == "elsewhere"
    assert sorted(entry["key"] for entry in deployment.wait_for_count(4)) == list(range(4))


@pytest.mark.kubemq(profile="current")
def test_a_live_task_is_left_alone_when_workers_join_on_other_nodes(deployment, gate):
    deployment.send("work", "long", 0, str(gate))
    holding(deployment, 1)
    deployment.workers(2, pool="solo")
    deployment.send("work", "later", countdown=4)
    deployment.wait_for_count(1)
    assert deployment.ran("start") == ["long", "later"]


def test_a_process_replays_the_registry_only_from_the_last_checkpoint(deployment, own_broker):
    client = Client(Settings.read(deployment.url, {}))
    client.publish(Message("kombu.registry", b"each replay warns of this"), store=True)
    for _ in range(1000):
        client.publish(Message("kombu.registry", b"", metadata="kubemq-celery-probe"), store=True)
    first = deployment.worker()
    deployment.send("work", "first")
    deployment.wait_for_count(1)
    deployment.wait_for(
        lambda: "kombu-checkpoint" in client.peek("kombu.registry.checkpoint")[0].metadata
    )
    assert first.stop() == 0
    second = deployment.worker()
    deployment.send("work", "second", exchange=deployment.queue, routing_key=deployment.queue)
    deployment.wait_for_count(2)
    assert ["foreign event" in each.log for each in (first, second)] == [True, False]


def test_a_checkpoint_of_a_lost_log_is_replaced(deployment, own_broker):
    client, channel = Client(Settings.read(deployment.url, {})), "kombu.registry.checkpoint"
    client.send(Message(channel, zlib.compress(b""), {"covers": "100"}, "kombu-checkpoint/1"))
    deployment.worker()
    deployment.send("work", "routed", exchange=deployment.queue, routing_key=deployment.queue)
    deployment.wait_for_count(1)
    deployment.wait_for(lambda: int(client.peek(channel)[0].tags.get("covers", 100)) < 100)
