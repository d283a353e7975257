"""`advance`, with a real worker for an app that has its own routes and namespace."""

import threading
import time
from datetime import datetime, timedelta, timezone

import freezegun
import pytest
import time_machine
from celery import Celery, chord
from celery.exceptions import TaskRevokedError

pytestmark = pytest.mark.kubemq(only="fake")

DAY = 86400


@pytest.fixture
def options():
    return {" Namespace": "Shop ", "dead_letter_queue": "dead"}


@pytest.fixture
def kubemq_app(options):
    app = Celery("shop", set_as_current=False)
    app.conf.update(
        task_routes={"remind": {"queue": "mail"}},
        broker_transport_options=options,
        result_backend_transport_options={"namespace": "shop"},
    )
    app.ran = []

    @app.task(name="remind", shared=False)
    def remind(who, again_in=None):
        app.ran.append(who)
        if again_in:
            remind.apply_async([f"{who} again"], countdown=again_in)
        return who

    @app.task(name="charge", bind=True, shared=False)
    def charge(self):
        app.ran.append(self.request.retries)
        if self.request.retries < 2:
            raise self.retry(countdown=600)
        return "charged"

    return app


@pytest.fixture
def app(kubemq_celery_app):
    return kubemq_celery_app


@pytest.fixture
def remind(app):
    return app.tasks["remind"]


@pytest.mark.parametrize("options", [{}, {"namespace": "shop"}], ids=["plain", "namespace"])
def test_a_three_day_countdown_runs_on_the_third_day(kubemq_broker, kubemq_celery_worker, remind):
    began = time.time()
    result = remind.apply_async(["a"], countdown=3 * DAY)
    kubemq_broker.advance(2 * DAY)
    assert not result.ready()
    kubemq_broker.advance(DAY)
    assert result.result == "a"
    assert [task.queue for task in kubemq_broker.tasks()] == ["mail"]
    assert began <= time.time() < began + 3600


@pytest.mark.parametrize("year", [2001, 2091])
@pytest.mark.parametrize(
    "travel",
    [lambda when: time_machine.travel(when, tick=False), freezegun.freeze_time],
    ids=["time-machine", "freezegun"],
)
@pytest.mark.parametrize("options", [{"message_expiration": 300}], ids=[""])
def test_it_works_while_the_users_clock_is_stopped(
    kubemq_broker, kubemq_celery_worker, app, remind, travel, year
):
    with travel(new_year := datetime(year, 1, 1, tzinfo=timezone.utc)):
        assert remind.delay("now").get(timeout=30) == "now"
        later = remind.apply_async(["later"], eta=new_year + timedelta(seconds=900), expires=1000)
        charged = app.tasks["charge"].delay()
        kubemq_broker.advance(600)
        assert app.ran == ["now", 0, 1]
        kubemq_broker.advance(600)
        assert app.ran == ["now", 0, 1, "later", 2]
        assert (later.get(timeout=30), charged.get(timeout=30)) == ("later", "charged")
        assert time.time() == new_year.timestamp()


def test_each_advance_runs_one_retry(kubemq_broker, kubemq_celery_worker, app):
    result = app.tasks["charge"].delay()
    kubemq_broker.advance(600)
    assert (result.state, app.ran) == ("RETRY", [0, 1])
    kubemq_broker.advance(" 600 ")
    assert (result.result, app.ran) == ("charged", [0, 1, 2])
    assert [task.retries for task in kubemq_broker.tasks("charge")] == [0, 1, 2]


def test_one_advance_runs_tasks_in_the_order_of_their_times(request, kubemq_broker, app, remind):
    app.conf.task_queue_max_priority = 9
    request.getfixturevalue("kubemq_celery_worker")
    remind.apply_async(["too late"], countdown=7500)
    remind.apply_async(["hour"], countdown=3600, priority=9)
    remind.apply_async(["minute", 1200], eta=datetime.now(timezone.utc) + timedelta(minutes=1))
    remind.apply_async(["seconds"], countdown=10)
    kubemq_broker.advance(timedelta(hours=2))
    assert app.ran == ["seconds", "minute", "minute again", "hour"]


def test_a_task_that_waits_in_the_worker_is_moved_too(
    kubemq_broker, kubemq_celery_worker, app, remind
):
    # The broker cannot tell whose ETA this is, finds it past, and so lets the worker have it.
    kubemq_broker.advance(DAY)
    result = remind.apply_async(["a"], countdown=600, correlation_id="not its ID")
    kubemq_broker.advance(300)
    assert app.control.inspect(timeout=30, limit=1).scheduled().popitem()[1]
    assert not result.ready()
    kubemq_broker.advance(300)
    assert result.result == "a"


def test_without_a_worker_tasks_wait_on_their_queue_for_weeks(request, kubemq_broker, app, remind):
    remind.delay("now")
    remind.apply_async(["soon"], countdown=DAY)
    remind.apply_async(["later"], countdown=30 * DAY)
    kubemq_broker.advance(DAY - 60)
    assert len(kubemq_broker.waiting("ns.shop.mail")) == 1
    kubemq_broker.advance(20 * DAY)
    assert len(kubemq_broker.waiting("ns.shop.mail")) == 2

    request.getfixturevalue("kubemq_celery_worker").wait_until_idle(30)
    assert app.ran == ["now", "soon"]
    kubemq_broker.advance(10 * DAY)
    assert app.ran == ["now", "soon", "later"]


def test_a_worker_keeps_its_seat_for_a_year(kubemq_broker, kubemq_celery_worker, remind, caplog):
    def journals():
        return [name for name in kubemq_broker.channels() if ".journal." in name]

    assert remind.delay("a").get(timeout=30) == "a"
    before = kubemq_broker.wait_for(journals)
    kubemq_broker.advance(365 * DAY)
    assert remind.delay("b").get(timeout=30) == "b"
    assert journals() == before
    assert kubemq_celery_worker.consumer.restart_count == 0
    assert caplog.text == ""


def test_it_is_the_transports_scheduler_that_moves_a_task(kubemq_broker, remind):
    remind.apply_async(["a"], countdown=DAY)
    kubemq_broker.advance(DAY)
    (message,) = kubemq_broker.waiting("ns.shop.mail")
    assert "kombu-copy" in message.tags  # Each of its moves has this tag.
    assert [each for each in kubemq_broker.waiting() if ".delay." in each.channel] == []


@pytest.mark.kubemq(retention_seconds=3600)
def test_a_retention_that_the_test_sets_is_honoured(kubemq_broker, remind):
    remind.delay("a")
    kubemq_broker.advance(3601)
    assert kubemq_broker.waiting("ns.shop.mail") == []


@pytest.mark.parametrize(
    "options", [{"namespace": "shop", "dead_letter_queue": "dead", "message_expiration": 3600}]
)
def test_tasks_expire(request, kubemq_broker, app, remind):
    stale = remind.delay("stale")
    kubemq_broker.advance(3601)
    expired = remind.apply_async(["expired"], expires=60)
    remind.apply_async(["in time"], expires=600)
    kubemq_broker.advance(61)

    request.getfixturevalue("kubemq_celery_worker").wait_until_idle(30)
    assert app.ran == ["in time"]
    with pytest.raises(TaskRevokedError, match="expired"):
        expired.get(timeout=30)
    (dead,) = kubemq_broker.dead_tasks()
    assert (dead.id, dead.queue, dead.reason) == (stale.id, "mail", "expired")


def test_a_chord_waits_for_a_delayed_member(kubemq_broker, kubemq_celery_worker, remind):
    result = chord([remind.s("a"), remind.s("b").set(countdown=3600)])(remind.s())
    kubemq_broker.advance(3000)
    assert not result.ready()
    kubemq_broker.advance(600)
    assert result.result == ["a", "b"]


def test_advance_waits_for_a_worker_that_is_only_slow(
    request, monkeypatch, kubemq_broker, app, remind
):
    monkeypatch.setattr("pytest_kubemq._celery.controller.PATIENCE", 2)
    worker = request.getfixturevalue("kubemq_celery_worker")
    remind.apply_async(["first", 60], countdown=60)
    worker.wait_until_idle(timeout=60)
    worker.consumer.call_soon(time.sleep, 5)
    kubemq_broker.advance(150)
    assert app.ran == ["first", "first again"]


def test_a_task_that_waits_for_the_test_does_not_stop_time(
    request, monkeypatch, kubemq_broker, app
):
    monkeypatch.setattr("pytest_kubemq._celery.controller.PATIENCE", 0.1)
    started, finish = threading.Event(), threading.Event()

    @app.task(shared=False)
    def block():
        started.set()
        return finish.wait(60)

    worker = request.getfixturevalue("kubemq_celery_worker")
    result = block.delay()
    assert started.wait(30)
    kubemq_broker.advance(60)
    with pytest.raises(AssertionError, match=r"busy after 0.1 s:(?s:.*)block.* started"):
        worker.wait_until_idle(timeout="0.1")
    finish.set()
    assert result.get(timeout=30) is True
