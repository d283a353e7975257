"""Messages and settings that are malformed, old-fashioned, or meant for another broker."""

import base64
import json
import random
import time
from datetime import datetime, timedelta, timezone

import pytest
from kombu import Connection, Queue
from kombu.exceptions import ChannelError

from kubemq_celery_common import KubeMQWarning, Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message
from kubemq_celery_common.names import channel_name
from kubemq_celery_common.settings import Settings
from tests.support.commands import ask
from tests.support.deployment import after

ODD = [
    None,
    True,
    -1,
    1e400,
    10**30,
    "",
    "x",
    "9999-12-31T23:59:59",
    "0001-01-01",
    [],
    [[1], {}],
    {},
]
ODD += [{"__type__": "datetime", "__value__": "x"}, ["a", "b"], "\ud800", "nan"]


@pytest.fixture
def client(deployment):
    return Client(Settings.read(deployment.url, {}))


@pytest.fixture
def dead(deployment):
    deployment.configure(broker_transport_options={"dead_letter_queue": deployment.name("dead")})
    return deployment.name("dead")


def a_task(deployment, client):
    deployment.send("add", 1, 2, queue=(sample := deployment.name("sample")))
    return json.loads(client.take(sample)[0].body)


def encoded(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def mutated(value, rng):
    """Return a copy of some JSON, with one part at any depth replaced or left out."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], rng)
    return copy


def test_a_body_of_the_wrong_shape_becomes_a_dead_letter(deployment, client, dead):
    deployment.configure(task_acks_late=True)
    envelope = a_task(deployment, client) | {"body": encoded([[1], {}])}
    client.send(Message(deployment.queue, json.dumps(envelope).encode()))
    deployment.send("work", "after")
    worker = deployment.worker()
    deployment.wait_for_count(1)
    deployment.wait_for_size(1, dead)
    assert ask(deployment, "dead-letters", "list")[0]["reason"] == "rejected"
    assert worker.stop() == 0


def test_no_message_stops_a_worker_or_a_command(deployment, own_broker, client, dead):
    rng, task = random.Random(7), a_task(deployment, client)
    task["headers"]["eta"] = task["headers"]["expires"] = None
    names = [
        "priority",
        *(f"kombu-{e}" for e in ("level", "due", "expires", "failures", "dead-at", "sent", "copy")),
    ]
    entry = {"v": 1, "subject": "0" * 16, "lasting": False, "at": time.time(), "removed": False}
    queue, seat = deployment.queue, "kombu.seat.9"
    entries = [
        entry | {"kind": "lease", "fields": [queue, "host", 1]},
        entry | {"kind": "binding", "fields": ["direct", "key", queue]},
        *(
            entry | {"kind": kind, "subject": subject, "fields": fields}
            for kind, subject, fields in [
                ("priority", queue, [1]),
                ("delays", queue, []),
                ("uses", queue, [f"kombu.delay.{queue}.0"]),
                ("queue", queue, []),
                ("renewal", queue, [1, 0.0, 0.0]),
                ("loss", queue, [3, True]),
                ("claim", seat, [1, "9.dead.dead"]),
                ("serves", "9", [queue]),
                ("position", "elsewhere", [1, 0, 0]),
                ("reply", "elsewhere", [1, "9.dead.dead"]),
            ]
        ),
    ]
    journal = "kombu.journal.9"
    for number in range(400):
        envelope = task | {"body": encoded(mutated([[1, 2], {}, {"chain": None}], rng))}
        if number % 4:
            envelope = task | {"headers": mutated(task["headers"], rng)}
            envelope = mutated(task, rng) if number % 2 else envelope
        tags = {"queue": queue, rng.choice(names): ascii(rng.choice(ODD))}
        elsewhere = [dead, journal, f"kombu.delay.{deployment.queue}.0"]
        channel = rng.choice(elsewhere) if number % 5 == 0 else deployment.queue
        client.send(Message(channel, json.dumps(envelope).encode(), tags))
    for record in [*(mutated(rng.choice(entries), rng) for _ in range(150)), *entries]:
        client.publish(Message("kombu.registry", json.dumps(record).encode()), store=True)
    for odd in (json.dumps(each).encode() for each in ODD):
        client.send(Message(journal, odd, metadata="kombu-settled/1"))
        client.send(
            Message("kombu.registry.checkpoint", odd, {"covers": "x"}, "kombu-checkpoint/1")
        )

    worker = deployment.worker()
    for odd in ODD:
        event = task | {"body": encoded(odd), "headers": {}}
        event["properties"] = task["properties"] | {"delivery_info": {"routing_key": "worker.x"}}
        topic = f"kombu.topic.{deployment.name('events')}.worker.#"
        for channel in (channel_name(topic), deployment.name("control.pidbox")):
            client.publish(Message(channel, json.dumps(event).encode()))
    deployment.wait_for(lambda: "of a lost consumer" in worker.log or not worker.alive)
    deployment.send("work", "after")
    deployment.wait_for(lambda: deployment.ran() or not worker.alive)
    for command in (
        ["doctor"],
        ["queues"],
        ["scheduled", "list"],
        ["upkeep", "--once"],
        ["waiting", "list"],
        ["dead-letters", "list", "--json", "--limit", "0"],
        ["dead-letters", "requeue"],
    ):
        status, output = deployment.run("kubemq", *command)
        assert status == 0, output
    assert worker.stop() == 0, worker.log[-5000:]
    assert "broker lost" not in worker.log


def test_an_eta_with_no_time_zone_waits_in_the_broker_as_utc(deployment, client):
    deployment.worker(env={"TZ": "Asia/Tokyo"})
    task, now = a_task(deployment, client), datetime.now(timezone.utc).replace(tzinfo=None)
    for key, seconds in (("far", 3600), ("near", 2)):
        task["headers"] |= {"task": "work", "eta": (now + timedelta(seconds=seconds)).isoformat()}
        task["body"] = encoded([[key], {}, {}])
        client.send(Message(deployment.queue, json.dumps(task).encode()))
    (near,) = deployment.wait_for_count(1)
    assert near["at"] >= now.replace(tzinfo=timezone.utc).timestamp() + 2
    assert list(deployment.app.control.inspect(limit=1, timeout=30).scheduled().values()) == [[]]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_the_first_task_protocol_is_understood(deployment, serializer):
    deployment.configure(
        task_protocol=1,
        task_serializer=serializer,
        accept_content=["json", "pickle"],
        result_backend=deployment.url,
    )
    deployment.send("work", "far", countdown=3600)
    deployment.wait_for_size(0)
    with pytest.raises(Refused, match="No queue is bound"):
        deployment.send("work", "lost", exchange=deployment.name("none"), routing_key="x")
    late = deployment.send("work", "late", expires=0.2)
    deployment.wait_for(after(0.2))
    deployment.worker()
    deployment.wait_for(lambda: late.state == "REVOKED")


#: gRPC compares Python's clock with the system's, so it keeps the true one.
SKEWED = """
import time, types, grpc._channel
true = time.time
grpc._channel.time = types.SimpleNamespace(**vars(time))
time.time = lambda: true() + {}
"""


def test_a_slow_producer_s_messages_do_not_expire_early(deployment):
    deployment.configure(broker_transport_options={"message_expiration": 60})
    deployment.script(SKEWED.format(-90) + "for key in range(10): work.delay(key)")
    deployment.worker()
    assert len(deployment.wait_for_count(10)) == 10


def test_doctor_reports_a_skewed_clock(deployment):
    examine = "from kubemq_celery._commands.doctor import examine; print(examine(app, []))"
    assert "s behind the server's" in deployment.script(SKEWED.format(-90) + examine)


@pytest.mark.kubemq(profile="community")
def test_a_worker_with_a_slow_clock_does_not_send_a_due_task_round_again(deployment, own_broker):
    deployment.send("work", "due", countdown=1, headers={"padding": "x" * 10**5})
    take = "q = app.connection().SimpleQueue(app.conf.task_default_queue); q.get(timeout=30).ack()"
    deployment.script(SKEWED.format(-90) + take)
    # Once on its queue, and once in the journal.
    assert sum(each.Bytes for each in own_broker._queues()) // 10**5 == 2


def test_purge_removes_and_counts_large_tasks_behind_small_ones(deployment):
    deployment.configure(broker_transport_options={"max_receive_size": 16 * 2**20})
    for size in [1] * 9 + [2 * 10**6] * 20:
        deployment.send("work", 0, headers={"padding": "x" * size})
    assert "Purged 29 messages" in deployment.run("purge", "-f")[1]
    deployment.wait_for_size(0)


@pytest.mark.kubemq(only="fake", token="secret")
def test_broker_port_and_password_fill_in_the_url(deployment, kubemq_address):
    host, port = kubemq_address.split(":")
    deployment.configure(broker_url=f"kubemq://{host}", broker_port=port, broker_password="secret")
    deployment.worker()
    deployment.send("work", "key")
    assert deployment.wait_for_count(1)[0]["key"] == "key"


@pytest.mark.parametrize(
    ("config", "options", "advice"),
    [
        ({"broker_transport_options": {"priority_steps": [0, 5]}}, {}, "task_queue_max_priority"),
        ({"broker_transport_options": {"queue_order_strategy": "priority"}}, {}, "take turns"),
        ({}, {"priority": 5}, "task_queue_max_priority"),
        ({}, {"queue": Queue("expiring", expires=60)}, "x-expires"),
    ],
)
def test_what_has_no_effect_says_what_to_set(deployment, config, options, advice):
    warn_once.cache_clear()
    deployment.configure(**config)
    with pytest.warns(KubeMQWarning, match=advice) as caught:
        for _ in range(2):
            deployment.send("add", 1, 2, **options)
    assert len(caught) == 1


def test_a_passive_declaration_fails_until_any_process_has_made_the_queue(deployment):
    def size(name):
        with Connection(deployment.url) as connection:
            return Queue(name)(connection).queue_declare(passive=True).message_count

    declared, sent_to = deployment.name("declared"), deployment.name("sent")
    with pytest.raises(ChannelError, match="NOT_FOUND"):
        size(declared)
    deployment.script(
        f"c = app.connection(); c.default_channel.queue_declare({declared!r})\n"
        f"c.Producer().publish(1, routing_key={sent_to!r})"
    )
    assert (size(declared), size(sent_to)) == (0, 1)


def test_code_written_for_kubemq_s_guide_runs(deployment):
    from kubemq_celery import Channel, KubeMQResultBackend, Transport, __version__, exceptions

    url = deployment.url.replace("kubemq://", "kubemq+async://")
    deployment.configure(broker_url=url, result_backend=url)
    deployment.worker()
    assert deployment.send("add", 4, 6).get(timeout=60) == 10
    assert isinstance(deployment.app.backend, KubeMQResultBackend)
    assert isinstance(deployment.app.connection().transport, Transport)
    assert (Transport.Channel, exceptions.Refused) == (Channel, Refused)
    assert __version__.count(".") == 2
