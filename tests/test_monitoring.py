"""Prometheus metrics and Flower, each over HTTP on loopback."""

import json
import re
import socket
import urllib.request

import pytest
from kombu import Queue
from prometheus_client.parser import text_string_to_metric_families

from kubemq_celery._commands.metrics import registry_for
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from tests.support.holder import holding

ODD = 'a "queue"\\ <b>é'


def fetch(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
        return reply.read().decode()


def serve(deployment, **config):
    """Start the metrics command, and return a call that scrapes it."""
    process = deployment.celery("kubemq", "metrics", "--port", "0", **config)
    port = deployment.wait_for(lambda: re.search(r"on 127.0.0.1, port (\d+)", process.log))[1]

    def scrape():
        families = text_string_to_metric_families(fetch(port, "/metrics"))
        return {
            (each.name.removeprefix("kubemq_celery_"), *each.labels.values()): each.value
            for family in families
            for each in family.samples
        }

    return scrape


def test_metrics_count_each_state_and_make_no_channel(deployment, own_broker, tmp_path):
    deployment.configure(
        broker_transport_options={"dead_letter_queue": "dead"},
        task_acks_late=True,
        task_queue_max_priority=5,
        worker_prefetch_multiplier=1,
    )
    queue = deployment.queue
    deployment.send("work", "rejected")
    with deployment.app.connection_for_read() as connection:
        Queue(queue)(connection).get().reject()
    for key in range(5):
        deployment.send("work", key, 0, str(tmp_path / "gate"), priority=key)
    deployment.send("work", "later", countdown=3600)
    for name, count in ((ODD, 2), ("EU.x", 1), ("stuck", 3)):
        for key in range(count):
            deployment.send("work", key, queue=name)
    scrape = serve(deployment)
    assert scrape()["workers",] == 0
    channels = own_broker.channels()
    with holding(own_broker.address, "stuck", 3):
        first = scrape()
    assert own_broker.channels() == channels
    assert (first["up",], first["server_channels",]) == (1, len(channels))
    assert [first["tasks_waiting", name] for name in (queue, ODD, "EU.x")] == [5, 2, 1]
    assert [first["tasks_stranded", name] for name in (queue, "stuck")] == [0, 3]

    worker = deployment.worker(pool="solo", concurrency=1)
    deployment.wait_for_count(1, "start")
    states = [(f"tasks_{state}", queue) for state in ("waiting", "held", "scheduled", "dead")]
    states.append(("consumers", queue))
    deployment.wait_for(
        lambda: list(map(scrape().get, [*states, ("workers",)])) == [4, 1, 1, 1, 1, 1]
    )
    age = ("oldest_task_age_seconds", ODD)
    # It has no value while the new worker's maintenance looks at that queue.
    assert 0 < first[age] < deployment.wait_for(lambda: scrape().get(age))
    worker.kill()
    deployment.wait_for(lambda: scrape()["workers",] == 0)


def test_metrics_say_when_the_server_is_down(deployment, dead_address):
    assert serve(deployment, broker_url=f"kubemq://{dead_address}")() == {("up",): 0}


@pytest.mark.kubemq(profile="current")
def test_metrics_are_the_same_through_each_node_and_download_no_queue(deployment, own_broker):
    deployment.worker("-Q", deployment.name("other"), pool="solo")
    for key in range(150):
        deployment.send("work", key)
    deployment.send("work", "later", countdown=3600)
    names = [
        ("tasks_waiting", deployment.queue),
        ("tasks_scheduled", deployment.queue),
        ("workers",),
    ]
    for node in range(3):
        options = {"client_id_prefix": f"node{node}"}  # Each has a connection of its own.
        own_broker.refuse_listings(2)
        app = deployment.new_app(broker_transport_options=options)
        samples = (each for family in registry_for(app, []).collect() for each in family.samples)
        found = {
            (e.name.removeprefix("kubemq_celery_"), *e.labels.values()): e.value for e in samples
        }
        assert list(map(found.get, names)) == [150, 1, 1]
    own_broker.refuse_listings(2)
    assert deployment.run("kubemq", "doctor")[0] == 0
    assert Client(Settings.read(deployment.url, {})).peek(deployment.queue)[0].sequence == 1


def test_flower_shows_the_queues(deployment, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    options = {"namespace": "shop", "auth_token_file": str(token)}
    deployment.configure(task_queue_max_priority=5, broker_transport_options=options)
    for priority in (0, 0, 3):
        deployment.send("work", "key", priority=priority)
    deployment.send("work", "key", queue="unserved")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ("--address=127.0.0.1", f"--port={port}")
    flower = deployment.celery("flower", *options, env={"FLOWER_UNAUTHENTICATED_API": "true"})
    deployment.wait_for(lambda: "Connected to" in flower.log)
    listed = json.loads(fetch(port, "/api/queues/length"))["active_queues"]
    assert {each["name"]: each["messages"] for each in listed} == {
        deployment.queue: 3,
        "unserved": 1,
    }
    assert f"<td>{deployment.queue}</td>" in fetch(port, "/broker")
