"""Remote control and monitoring."""

import pytest

from tests.support.events import listening


def test_each_worker_answers_once_and_no_channel_is_left(deployment, kubemq_broker):
    names = sorted(worker.name for worker in deployment.workers(3))
    control = deployment.app.control
    for command in ("ping", "active", "stats", "registered"):
        replies = control.broadcast(command, reply=True, timeout=2)
        assert sorted(name for reply in replies for name in reply) == names
    assert not [name for name in kubemq_broker.channels() if "pidbox" in name]


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_control_commands_take_effect(deployment, pool):
    worker = deployment.worker(pool=pool)
    control, asked = deployment.app.control, {"reply": True, "limit": 1, "timeout": 30}
    deployment.wait_for(lambda: control.ping(limit=1))
    extra = deployment.name("extra")
    revoked = deployment.send("work", "revoked", queue=extra)
    deployment.send("work", "kept", queue=extra)

    assert "ok" in control.revoke(revoked.id, **asked)[0][worker.name]
    assert "ok" in control.rate_limit("add", "10/s", **asked)[0][worker.name]
    assert "ok" in control.add_consumer(extra, **asked)[0][worker.name]
    deployment.wait_for_count(1)
    assert "ok" in control.cancel_consumer(extra, **asked)[0][worker.name]
    inspect = control.inspect(limit=1, timeout=30)
    deployment.wait_for(lambda: len(inspect.active_queues()[worker.name]) == 1)
    deployment.send("work", "unconsumed", queue=extra)
    control.shutdown()

    assert worker.wait() == 0
    assert deployment.ran() == ["kept"]
    deployment.wait_for_size(1, extra)


def test_a_new_worker_learns_of_earlier_revocations(deployment):
    deployment.worker()
    later = deployment.name("later")
    revoked = deployment.send("work", "revoked", queue=later)
    deployment.send("work", "kept", queue=later)
    deployment.app.control.revoke(revoked.id, reply=True, limit=1, timeout=30)
    worker = deployment.worker("-Q", later, mingle=True, concurrency=1)
    deployment.wait_for_count(1)
    assert deployment.ran() == ["kept"]
    assert "mingle: sync complete" in worker.log


def test_two_listeners_each_get_every_event(deployment):
    deployment.configure(task_send_sent_event=True)
    deployment.worker("-E")
    kinds = ("task-sent", "task-received", "task-started", "task-succeeded")
    with listening(deployment.new_app()) as first, listening(deployment.new_app()) as second:
        ids = [deployment.send("add", n, n).id for n in range(25)]
        expected = sorted((kind, id) for kind in kinds for id in ids)

        def seen(events):
            return sorted((each["type"], each["uuid"]) for each in events if "uuid" in each)

        deployment.wait_for(lambda: min(len(seen(first)), len(seen(second))) >= len(expected))
    assert seen(first) == seen(second) == expected


def test_celery_purge_covers_priorities_and_scheduled_tasks(deployment):
    deployment.configure(task_queue_max_priority=5)
    for priority in range(6):
        deployment.send("add", 1, 2, priority=priority)
    deployment.send("add", 1, 2, countdown=3600)
    deployment.wait_for_size(6)
    status, output = deployment.run("purge", "-f")
    assert status == 0
    assert "Purged 7 messages" in output
    deployment.wait_for_size(0)
