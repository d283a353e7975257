"""``celery kubemq``, run as an operator would."""

import time
from importlib import import_module

import pytest
from kombu import Exchange, Queue
from kombu.transport.virtual import UndeliverableWarning

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from tests.support.commands import ask, problems
from tests.support.holder import holding


@pytest.fixture
def dead(deployment):
    deployment.configure(broker_transport_options={"dead_letter_queue": deployment.name("dead")})
    return deployment.name("dead")


def bury(deployment, count, queue):
    """Make dead letters of new tasks, and return their IDs."""
    ids = [deployment.send("work", key, queue=queue).id for key in range(count)]
    rejected = []
    with deployment.app.connection_for_read() as connection:
        on_message = lambda message: rejected.append(message.reject())  # noqa: E731
        with connection.Consumer([Queue(queue)], on_message=on_message):
            while len(rejected) < count:
                connection.drain_events(timeout=30)
    return ids


def test_doctor_passes_a_healthy_set_up(deployment):
    deployment.worker(pool="solo")
    status, output = deployment.run("kubemq", "doctor")
    assert status == 0
    assert {line.split()[0] for line in output.splitlines()} == {"ok"}
    assert "delays up to 43200 s" in output


def test_doctor_fails_on_a_dead_address_or_a_bad_option(deployment, dead_address):
    dead = ask(deployment, "doctor", status=1, broker_url=f"kubemq://{dead_address}")
    assert problems(dead) == [("connection", "failed")]
    bad = ask(deployment, "doctor", status=1, broker_transport_options={"max_batch_size": "lots"})
    assert problems(bad) == [("settings", "failed")]


@pytest.mark.kubemq(only="fake", token="right")
def test_doctor_fails_on_a_wrong_token(deployment):
    wrong = ask(deployment, "doctor", status=1, broker_transport_options={"auth_token": "wrong"})
    assert problems(wrong) == [("access", "failed")]


@pytest.mark.parametrize("scheme", ["kubemq", "redis"])
def test_doctor_fails_on_a_result_backend_that_cannot_be_reached(deployment, dead_address, scheme):
    backend = f"{scheme}://:secret@{dead_address}"
    findings = ask(deployment, "doctor", status=1, result_backend=backend)
    assert problems(findings) == [("workers", "warning"), ("backend", "failed")]
    assert "secret" not in str(findings)


def test_doctor_warns_of_a_server_with_many_channels(deployment, own_broker, monkeypatch):
    doctor = import_module("kubemq_celery._commands.doctor")
    monkeypatch.setattr(doctor, "_MANY_CHANNELS", 50)
    Client(Settings.read(deployment.url, {})).send_batch(Message(f"c{n}", b"x") for n in range(50))
    findings = [each._asdict() for each in doctor.examine(deployment.app, [])]
    assert problems(findings) == [("channels", "warning"), ("workers", "warning")]


def test_doctor_warns_of_conflicts_and_stranded_messages(deployment):
    client = Client(Settings.read(deployment.url, {}))
    client.send(Message(deployment.queue, b"held"))
    options = {"message_expiration": 7 * 86400, "dead_leter_queue": "typo"}
    with holding(deployment.url.removeprefix("kubemq://"), deployment.queue):
        findings = ask(deployment, "doctor", broker_transport_options=options)
    assert sorted(check for check, _ in problems(findings)) == [
        *["settings"] * 2,
        "stranded",
        "workers",
    ]


def test_queues_counts_each_state(deployment, dead, tmp_path):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    began = time.time()
    bury(deployment, 1, deployment.queue)
    for key in range(6):
        deployment.send("work", key, 0, str(tmp_path / "gate"))
    for key in range(3):
        deployment.send("work", key, countdown=3600)
    deployment.worker()
    deployment.wait_for_count(2, "start")
    deployment.wait_for(lambda: deployment.size() == 4)
    (row,) = (each for each in ask(deployment, "queues") if each["queue"] == deployment.queue)
    assert 0 < row.pop("oldest_seconds") < time.time() - began
    counts = {"waiting": 4, "held": 2, "scheduled": 3, "dead_lettered": 1, "consumers": 1}
    assert row == {"queue": deployment.queue, **counts}
    _, table = deployment.run("kubemq", "queues", "-Q", f" {deployment.queue}, ")
    assert table.splitlines()[1].split()[:6] == [deployment.queue, "4", "2", "3", "1", "1"]


def test_dead_letters_are_listed_requeued_and_purged(deployment, dead):
    other = deployment.name("other")
    first, second = bury(deployment, 3, deployment.queue), bury(deployment, 2, other)
    backend = {"result_backend": deployment.url}
    deployment.new_app(**backend).backend.mark_as_failure(first[1], KeyError("sku"))
    letters = ask(deployment, "dead-letters", "list", **backend)
    assert [(each["args"], each["error"]) for each in letters[:2]] == [
        ("(0,)", None),
        ("(1,)", "KeyError('sku')"),
    ]
    assert [each["id"] for each in letters] == first + second
    assert (letters[0]["task"], letters[0]["reason"]) == ("work", "rejected")

    assert ask(deployment, "dead-letters", "requeue", "--from", other) == {"requeued": 2, "left": 3}
    assert ask(deployment, "dead-letters", "purge", "-f", "--id", first[1])["purged"] == 1
    assert [each["id"] for each in ask(deployment, "dead-letters", "list")] == [first[0], first[2]]
    deployment.worker("-Q", other)
    assert sorted(entry["key"] for entry in deployment.wait_for_count(2)) == [0, 1]


def test_an_unroutable_letter_is_requeued_once_it_has_a_route(deployment, dead):
    exchange = Exchange(deployment.name("orders"), "topic")
    with pytest.warns(UndeliverableWarning, match="dead-letter queue"):
        deployment.send("work", "key", exchange=exchange.name, routing_key="a.b")
    assert ask(deployment, "dead-letters", "requeue") == {"requeued": 0, "left": 1}
    deployment.worker(task_queues=[Queue(deployment.name("bound"), exchange, "a.*")])
    assert ask(deployment, "dead-letters", "requeue") == {"requeued": 1, "left": 0}
    assert deployment.wait_for_count(1)[0]["key"] == "key"
