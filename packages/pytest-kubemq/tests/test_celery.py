import gc
import logging
import sys
import threading

import celery
import pytest
from celery import bootsteps

from pytest_kubemq._celery import running_app, running_worker


@celery.shared_task(name="pytest_kubemq.tests.add")
def add(x, y):
    return x + y


def test_the_worker_runs_a_shared_task(kubemq_celery_worker):
    assert add.delay(4, 6).get(timeout=30) == 10


def test_a_task_defined_later_runs_after_a_reload(kubemq_celery_app, kubemq_celery_worker):
    @kubemq_celery_app.task
    def double(x):
        return 2 * x

    kubemq_celery_worker.reload()
    assert double.delay(4).get(timeout=30) == 8


def test_two_apps_on_one_broker_keep_apart(kubemq_broker, kubemq_prefix):
    with running_app(kubemq_broker, f"{kubemq_prefix}a-") as idle:
        unserved = add.delay(1, 1)
        with running_app(kubemq_broker, f"{kubemq_prefix}b-") as busy, running_worker(busy):
            assert add.apply_async((2, 2), task_id=unserved.id).get(timeout=30) == 4
            assert busy.control.ping(timeout=30, limit=1)
            assert idle.control.ping(timeout=0.5) == []
        assert unserved.state == "PENDING"


@pytest.mark.kubemq(only="fake")
def test_the_fake_shows_a_sent_task(kubemq_broker, kubemq_celery_app, kubemq_prefix):
    result = add.apply_async((1,), {"y": 2}, countdown=20)
    (task,) = kubemq_broker.tasks()
    assert (task.id, task.name, task.args, task.kwargs) == (result.id, add.name, (1,), {"y": 2})
    assert (task.queue, task.eta is not None) == (f"{kubemq_prefix}celery", True)


def test_a_worker_that_dies_while_starting_fails_at_once(kubemq_celery_app, caplog):
    class Broken(bootsteps.StartStopStep):
        def start(self, worker):
            raise LookupError("no disk")

    kubemq_celery_app.steps["consumer"].add(Broken)
    with (
        pytest.raises(RuntimeError, match="before it was ready"),
        running_worker(kubemq_celery_app),
    ):
        pass
    assert "no disk" in caplog.text
    assert not celery.result.task_join_will_block()


@pytest.mark.kubemq(token="secret")
def test_the_app_is_given_the_token(kubemq_celery_worker):
    assert add.delay(1, 2).get(timeout=30) == 3


@pytest.mark.kubemq(only="fake")
def test_celerys_variables_cannot_redirect_the_app(request, monkeypatch, kubemq_broker):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "cache+memory://")
    app = request.getfixturevalue("kubemq_celery_app")
    assert app.conf.broker_url == app.conf.result_backend == kubemq_broker.url


@pytest.mark.kubemq(only="fake")
def test_they_leave_the_process_as_they_found_it(kubemq_broker, kubemq_prefix):
    def state():
        return celery.current_app._get_current_object(), logging.getLogger().level

    before, threads = state(), set(threading.enumerate())
    with running_app(kubemq_broker, kubemq_prefix) as app, running_worker(app):
        assert add.delay(1, 2).get(timeout=30) == 3
    assert state() == before
    # The transport and the backend keep a subscription while the broker runs, and try to renew it
    # until the app is garbage.
    kubemq_broker.stop()
    del app
    gc.collect()
    kubemq_broker.wait_for(lambda: set(threading.enumerate()) <= threads, 30)


@pytest.mark.kubemq(only="fake")
def test_a_worker_stops_though_its_broker_has_gone(kubemq_broker, kubemq_celery_app):
    with running_worker(kubemq_celery_app, shutdown_timeout=30) as worker:
        kubemq_broker.stop()
        kubemq_broker.wait_for(lambda: worker.consumer.restart_count, 30)


def test_a_missing_package_is_named(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubemq_celery_backend", None)
    with pytest.raises(pytest.fail.Exception, match="cannot import kubemq_celery_backend"):
        request.getfixturevalue("kubemq_celery_app")
