"""What a test can ask about its tasks: what was sent, what died, and whether all have run."""

import dataclasses
from datetime import datetime, timezone

import pytest
from celery import Celery
from celery.exceptions import Reject
from kombu import Queue

FAR = datetime(2091, 1, 1, tzinfo=timezone.utc)


def route(name, args, *_, **__):
    return {"queue": "by function"} if name == "fan" and args == [""] else None


@pytest.fixture
def kubemq_app():
    app = Celery("shop", set_as_current=False)
    app.conf.update(
        task_queues=[Queue("celery"), Queue("urgent", max_priority=9), Queue("dead")],
        task_routes=[{"mail.*": {"queue": "mail"}}, route],
        broker_transport_options={"namespace": "shop", "dead_letter_queue": "dead"},
    )
    app.ran = []

    @app.task(name="mail.send", shared=False)
    def send(*args, **kwargs):
        app.ran.extend(args)

    @app.task(name="fan", shared=False)
    def fan(depth):
        app.ran.append(depth)
        for priority in (0, 7) if depth else ():
            fan.apply_async([depth - 1], queue="urgent", priority=priority)

    @app.task(name="refuse", acks_late=True, shared=False)
    def refuse(who):
        app.ran.append(who)
        raise Reject(requeue=False)

    return app


def test_an_idle_worker_has_run_what_its_tasks_sent(kubemq_celery_app, kubemq_celery_worker):
    app = kubemq_celery_app
    app.send_task("fan", [3])
    app.send_task("fan", ["not yet"], countdown=3600)
    kubemq_celery_worker.wait_until_idle(60)
    assert sorted(app.ran) == [0] * 8 + [1] * 4 + [2] * 2 + [3]


def test_the_worker_serves_queues_chosen_at_the_last_moment(
    kubemq_celery_app, kubemq_celery_worker
):
    app = kubemq_celery_app
    app.send_task("fan", [0], queue="ad hoc")
    app.send_task("fan", [""])
    kubemq_celery_worker.wait_until_idle(60)
    assert set(app.ran) == {0, ""}
    served = {queue.name for queue in kubemq_celery_worker.consumer.task_consumer.queues}
    assert served == {"celery", "urgent", "mail", "ad hoc", "by function"}


@pytest.mark.kubemq(only="fake")
def test_a_rejected_task_is_a_dead_task(kubemq_broker, kubemq_celery_app, kubemq_celery_worker):
    result = kubemq_celery_app.send_task("refuse", ["a"])
    kubemq_celery_app.send_task("mail.send", ["b"])
    kubemq_celery_worker.wait_until_idle(60)

    (dead,) = kubemq_broker.dead_tasks()
    assert (dead.id, dead.args, dead.queue, dead.reason) == (
        result.id,
        ("a",),
        "celery",
        "rejected",
    )
    assert kubemq_broker.dead_tasks("refuse", reason=" Rejected") == [dead]
    assert kubemq_broker.dead_tasks(reason="expired") == []
    assert [task.name for task in kubemq_broker.tasks()] == ["refuse", "mail.send"]
    assert sorted(kubemq_celery_app.ran) == ["a", "b"]


@pytest.mark.kubemq(only="fake")
def test_so_it_is_with_the_default_dead_letter_queue(request, kubemq_broker, kubemq_celery_app):
    kubemq_celery_app.conf.broker_transport_options = {}
    worker = request.getfixturevalue("kubemq_celery_worker")
    result = kubemq_celery_app.send_task("refuse", ["a"])
    worker.wait_until_idle(60)
    (dead,) = kubemq_broker.wait_for(kubemq_broker.dead_tasks)
    assert (dead.id, dead.queue, dead.reason) == (result.id, "celery", "rejected")
    assert len(kubemq_broker.waiting("kombu.dead-letters")) == 1


@pytest.mark.kubemq(only="fake")
def test_tasks_have_their_options_and_can_be_filtered(kubemq_broker, kubemq_celery_app):
    send, tasks = kubemq_celery_app.tasks["mail.send"], kubemq_broker.tasks
    send.delay("a", to="x", cc="y")
    send.apply_async(["b"], queue="urgent", priority=7, expires=FAR, headers={"tenant": "t"})
    kubemq_celery_app.send_task("fan", [1], eta=FAR, retries=2)
    plain, urgent, retried = tasks()

    assert (plain.priority, plain.expires, plain.retries, plain.reason) == (0, None, 0, None)
    assert (urgent.priority, urgent.expires, urgent.headers["tenant"]) == (7, FAR, "t")
    assert tasks(send) == tasks(" mail.send ") == tasks(eta=None) == [plain, urgent]
    assert tasks(send, queue="mail ") == tasks(args=["a"]) == tasks(kwargs={"to": "x"}) == [plain]
    assert tasks(priority="7") == tasks(headers={"tenant": "t"}) == tasks(expires=FAR) == [urgent]
    assert tasks(retries=2) == tasks(id=retried.id) == tasks(eta=FAR) == [retried]
    assert tasks("fan", priority=7) == []

    released = ("id", "name", "args", "kwargs", "eta", "queue")
    assert urgent == type(urgent)(**{name: dataclasses.asdict(urgent)[name] for name in released})
    with pytest.raises(TypeError, match="no field 'quene'; try id, name"):
        tasks(quene="mail")
    with pytest.raises(ValueError, match=r"priority must be a whole number.*'high'"):
        tasks(priority="high")
    with pytest.raises(ValueError, match="args must be a list or a tuple"):
        tasks(args="a")
