"""Deployments that share a server, and moving tasks between them."""

import json
import subprocess
import sys

import pytest
from kombu import Connection, Queue

from kubemq_celery_common import ConfigurationError
from tests.support.commands import ask, problems
from tests.support.events import listening


def within(namespace):
    options = {"namespace": namespace}
    return {"broker_transport_options": options, "result_backend_transport_options": options}


def test_two_namespaces_see_nothing_of_each_other(deployment, own_broker):
    deployment.configure(result_backend=deployment.url, worker_send_task_events=True)
    names = ("staging", " Production ")
    workers = [deployment.worker(pool="solo", wait=False, **within(name)) for name in names]
    staging, production = apps = [deployment.new_app(**within(name.lower())) for name in names]
    with listening(staging) as events:
        for worker in workers:
            worker.wait_ready()
        for app, worker in zip(apps, workers, strict=True):
            results = [app.tasks["work"].delay(worker.name) for _ in range(5)]
            assert {result.get(timeout=60) for result in results} == {worker.name}
            deployment.wait_for(lambda app=app: app.control.ping())
            assert app.control.ping() == [{worker.name: {"ok": "pong"}}]
        deployment.wait_for(lambda: sum(e["type"] == "task-succeeded" for e in events) == 5)
    assert {each["hostname"] for each in events} == {workers[0].name}
    assert all(each["key"] == each["worker"] for each in deployment.entries())
    assert staging.AsyncResult(results[0].id).state == "PENDING"

    production.tasks["work"].apply_async(["later"], countdown=3600, queue=deployment.name("more"))
    listed = [ask(deployment, "scheduled", "list", **within(name)) for name in names]
    assert list(map(len, listed)) == [0, 1]
    assert [row["queue"] for row in ask(deployment, "queues", **within("staging"))] == [
        deployment.queue
    ]
    assert all(name.startswith(("ns.staging.", "ns.production.")) for name in own_broker.channels())


def test_global_keyprefix_with_no_namespace_stops_everything(deployment):
    deployment.configure(broker_transport_options={"global_keyprefix": "prod:"})
    with pytest.raises(ConfigurationError, match="does not keep deployments apart"):
        deployment.send("work", "queued")
    worker = deployment.worker(pool="solo", wait=False)
    assert problems(ask(deployment, "doctor", status=1)) == [("settings", "failed")]
    assert worker.wait() != 0
    assert "global_keyprefix 'prod:' does not keep deployments apart" in worker.log


def test_a_url_alone_finds_the_workers_of_its_namespace(deployment):
    url = f"{deployment.url}/{deployment.prefix}production"
    deployment.configure(control_exchange="celery")
    deployment.send("work", "outside")
    worker = deployment.worker(pool="solo", broker_url=url, result_backend=url)
    app = deployment.new_app(broker_url=url, result_backend=deployment.url)
    assert app.tasks["add"].delay(4, 6).get(timeout=60) == 10
    command = [sys.executable, "-m", "celery", "-b", url, "inspect", "ping", "-d", worker.name]
    assert "pong" in subprocess.check_output([*command, "--timeout=30"], text=True)
    assert deployment.ran() == []


def test_move_takes_namespaces_from_urls(deployment):
    first, second = (f"{deployment.url}/{deployment.prefix}{name}" for name in ("a", "b"))
    deployment.send("work", "key")
    deployment.configure(broker_url=first, broker_transport_options={"global_keyprefix": "a:"})
    moved = [{"queue": deployment.queue, "waiting": 1, "scheduled": 0}]
    assert ask(deployment, "move", "--from-namespace", "", "-Q", deployment.queue) == moved
    status, output = deployment.run("kubemq", "move", "--to", second, "--to-namespace", "c")
    assert (status, "leave out --to-namespace" in output) == (1, True)
    assert ask(deployment, "move", "--to", second) == moved
    deployment.configure(broker_url=second)
    deployment.wait_for_size(1)


def test_move_brings_waiting_and_scheduled_tasks_into_a_namespace(deployment):
    namespace = deployment.prefix.replace(".", "")
    deployment.configure(task_queue_max_priority=5, task_compression="gzip")
    for key in range(40):
        deployment.send("work", key, priority=key // 39, expires=3600)
    later = deployment.send("work", "later", countdown=3 * 86400)
    assert "there already" in deployment.run("kubemq", "move")[1]

    deployment.configure(**within(namespace))
    moved = ask(deployment, "move", "--from-namespace", "", "-Q", deployment.queue)
    assert moved == [{"queue": deployment.queue, "waiting": 40, "scheduled": 1}]
    assert [each["id"] for each in ask(deployment, "scheduled", "list")] == [later.id]
    (left,) = ask(deployment, "queues", "-Q", deployment.queue, broker_transport_options={})
    assert (left["waiting"], left["scheduled"]) == (0, 0)
    deployment.worker(pool="solo")
    assert [each["key"] for each in deployment.wait_for_count(40)] == [39, *range(39)]


def test_move_reaches_another_kind_of_broker(deployment):
    from kubemq_celery._commands.connecting import connect
    from kubemq_celery._commands.moving import move
    from kubemq_celery._store.readers import visit

    sent = deployment.send("work", "later", countdown=3600, expires=7200)
    app = deployment.app
    with visit(connect(app)) as visitor:
        assert len(list(move(app, visitor, [deployment.queue], "memory://", None))) == 1
    with Connection("memory://") as other:
        message = Queue(deployment.queue)(other).get(no_ack=True)
    assert (message.headers["id"], json.loads(message.body)[0]) == (sent.id, ["later"])
    assert message.headers["eta"]
    assert float(message.properties["expiration"]) == pytest.approx(7_200_000, abs=60_000)
