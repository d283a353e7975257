"""Rejected, unknown, unreadable and poisonous tasks."""

import pytest

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Reader
from kubemq_celery_common.settings import Settings
from tests.support.commands import ask


@pytest.fixture
def dead(deployment):
    """Set up a dead-letter queue, and return a function that takes its next letter."""
    name = deployment.name("dead")
    deployment.configure(
        broker_transport_options={"dead_letter_queue": name, "max_receive_count": "3"}
    )
    with deployment.app.connection_for_read() as connection:
        get = connection.default_channel.basic_get
        yield lambda: deployment.wait_for(lambda: get(name, no_ack=True))


def cause(letter):
    (death,) = letter.headers["x-death"]
    return death["queue"], death["reason"]


def test_a_requeued_task_comes_back_as_redelivered(deployment):
    deployment.worker()
    deployment.send("reject", "key", True, True)
    deployment.wait_for_count(1)
    assert [entry["redelivered"] for entry in deployment.entries("start")] == [False, True]


def test_by_default_what_is_rejected_unknown_or_undecodable_is_a_dead_letter(deployment):
    deployment.send("reject", "rejected", False)
    deployment.app.send_task("removed.by.a.deploy")
    with deployment.app.producer_or_acquire() as producer:
        broken = {"content_type": "application/json", "content_encoding": "utf-8"}
        producer.publish("{", deployment.queue, headers={"task": "work", "id": "id"}, **broken)
    deployment.send("work", "next")
    worker = deployment.worker(concurrency=1)
    deployment.wait_for_count(1)
    assert worker.stop() == 0
    deployment.wait_for_size(0)
    assert deployment.ran("start") == ["rejected", "next"]
    letters = ask(deployment, "dead-letters", "list")
    assert sorted(each["task"] for each in letters) == ["reject", "removed.by.a.deploy", "work"]


def test_dead_letters_go_after_their_retention(deployment):
    deployment.configure(broker_transport_options={"dead_letter_retention": 2})
    deployment.worker(pool="solo")
    deployment.send("reject", "key", False)
    for size in (1, 0):
        deployment.wait_for(lambda size=size: deployment.size("kombu.dead-letters") == size)


def test_a_task_runs_though_its_custom_request_raised_once(deployment):
    deployment.worker()
    deployment.send("fussy", "key")
    assert deployment.wait_for_count(1)[0]["key"] == "key"


def test_rejected_and_unknown_tasks_become_dead_letters(deployment, dead):
    deployment.worker()
    for send in (
        lambda: deployment.send("reject", "key", False),
        lambda: deployment.app.send_task("no.such.task"),
    ):
        result, letter = send(), dead()
        assert letter.headers["id"] == result.id
        assert cause(letter) == (deployment.queue, "rejected")
    assert deployment.ran("start") == ["key"]


def test_max_receive_count_ends_a_requeue_loop(deployment, dead):
    deployment.worker()
    deployment.send("reject", "key", True)
    assert cause(dead()) == (deployment.queue, "max_receive_count")
    assert deployment.ran("start") == ["key"] * 3


def test_a_task_that_kills_its_worker_becomes_a_dead_letter_alone(deployment, dead):
    deployment.configure(task_acks_late=True)
    poison = deployment.send("kill_worker", "poison")
    for key in range(3):
        deployment.send("work", key, 0.1)
    for _ in range(3):
        assert deployment.worker(concurrency=1, wait=False).wait() == -9
    deployment.worker(concurrency=1)
    letter = dead()
    assert letter.headers["id"] == poison.id
    assert cause(letter) == (deployment.queue, "max_receive_count")
    deployment.wait_for(lambda: set(deployment.ran()) == {0, 1, 2})
    assert deployment.ran("start").count("poison") == 3


def test_foreign_bodies_are_set_aside_once_and_the_worker_goes_on(deployment):
    bodies = [b"raw bytes", b"\xff\xfe\x00", b"[]", b'{"a":1}', b'{"properties":{},"body":5}']
    client = Client(Settings.read(deployment.url, {}))
    for body in bodies:
        client.send(Message(deployment.queue, body))
    deployment.send("work", "after")
    worker = deployment.worker()
    deployment.wait_for_count(1)
    assert worker.stop() == 0
    assert worker.log.count("not a Kombu envelope") == len(bodies)
    letters = Reader(client, "kombu.dead-letters").pages()
    assert [each.body for page in letters for each in page] == bodies
    deployment.wait_for_size(0)


def test_with_a_limit_of_one_a_task_kills_one_worker(deployment):
    deployment.configure(broker_transport_options={"max_receive_count": 1})
    poison = deployment.send("kill_worker", "poison")
    assert deployment.worker(concurrency=1, wait=False).wait() == -9
    deployment.worker(concurrency=1)
    deployment.wait_for(lambda: deployment.size("kombu.dead-letters") == 1)
    (letter,) = ask(deployment, "dead-letters", "list")
    assert (letter["id"], letter["reason"]) == (poison.id, "max_receive_count")
    assert deployment.ran("start") == ["poison"]
