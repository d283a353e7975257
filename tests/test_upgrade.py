"""The last release and this one: each other's stored tasks, and one queue between them."""

import json
from collections import Counter

import pytest
from kombu import Exchange, Queue

from kubemq_celery._commands.connecting import connect
from kubemq_celery._store.counts import count


@pytest.fixture
def old(deployment, released):
    assert "_backlog" in deployment.script(
        "import kubemq_celery, os; print(os.listdir(kubemq_celery.__path__[0]))", release=released
    )
    return {"release": released}


def test_what_the_last_release_stored_is_read_whole(deployment, old, tmp_path):
    exchange, bound = Exchange(deployment.name("orders"), "topic"), deployment.name("bound")
    queues = [Queue(deployment.queue), Queue(bound, exchange, "order.#")]
    deployment.configure(
        task_acks_late=True,
        task_queue_max_priority=9,
        broker_transport_options={"dead_letter_queue": deployment.name("dead")},
    )
    gate = str(tmp_path / "gate")
    victim = deployment.worker(task_queues=queues, worker_prefetch_multiplier=2, **old)
    deployment.script("reject.delay('dead', False, True); work.delay('done')", **old)
    deployment.wait_for_count(1)
    deployment.script(f"for key in range(4): work.delay(f'held {{key}}', 0, {gate!r})", **old)
    server = connect(deployment.app)
    deployment.wait_for(lambda: count(server, [deployment.queue])[0][1:4] == (0, 4, 0))
    assert deployment.size(deployment.name("dead")) == 1
    victim.kill()
    deployment.script(
        "work.delay('waiting'); work.apply_async(['urgent'], priority=9)\n"
        "work.apply_async(['native'], countdown=5); work.apply_async(['ladder'], countdown=14)",
        **old,
    )
    (tmp_path / "gate").touch()

    deployment.send("work", "routed", exchange=exchange.name, routing_key="order.new")
    assert deployment.size(bound) == 1
    _, letters = deployment.run("kubemq", "dead-letters", "list", "--json")
    assert [each["task"] for each in json.loads(letters)] == ["reject"]
    deployment.worker(concurrency=1)
    deployment.wait_for_count(9)
    ran = deployment.ran()
    assert ran[:3] == ["done", "urgent", "waiting"]
    assert sorted(ran[3:]) == [*(f"held {key}" for key in range(4)), "ladder", "native"]


def test_both_releases_share_a_queue_and_run_each_task_once(deployment, old):
    deployment.configure(task_acks_late=True)
    workers = [deployment.worker(**old), deployment.worker()]
    for key in range(10):
        deployment.send("work", f"new delayed {key}", countdown=13)
    deployment.script(
        "for key in range(10): work.apply_async([f'old delayed {key}'], countdown=13)\n"
        "for key in range(300): work.delay(f'old {key}', 0.01)",
        **old,
    )
    for key in range(300):
        deployment.send("work", f"new {key}", 0.01)
    deployment.wait_for_count(620)
    assert len(deployment.app.control.ping(limit=2, timeout=30)) == 2
    assert [worker.stop() for worker in workers] == [0, 0]
    assert set(Counter(deployment.ran("start")).values()) == {1}
    assert len({entry["worker"] for entry in deployment.entries()}) == 2


@pytest.mark.parametrize("dies", ["old", "new"])
def test_each_release_recovers_the_other_s_dead_worker(deployment, old, tmp_path, dies):
    deployment.configure(task_acks_late=True)
    for key in range(6):
        deployment.send("work", key, 0, str(tmp_path / "gate"))
    victim = deployment.worker(**(old if dies == "old" else {}))
    server = connect(deployment.app)
    deployment.wait_for(lambda: count(server, [deployment.queue])[0].held == 6)
    deployment.worker(**({} if dies == "old" else old))
    victim.kill()
    (tmp_path / "gate").touch()
    assert sorted(entry["key"] for entry in deployment.wait_for_count(6)) == list(range(6))


def test_the_last_release_routes_by_this_one_s_bindings(deployment, old):
    exchange = Exchange(deployment.name("orders"), "topic")
    deployment.worker(task_queues=[Queue(deployment.name("bound"), exchange, "a.*")])
    options = {"exchange": exchange.name, "routing_key": "a.b"}
    deployment.script(f"work.apply_async(['routed'], **{options})", **old)
    assert deployment.wait_for_count(1)[0]["key"] == "routed"
