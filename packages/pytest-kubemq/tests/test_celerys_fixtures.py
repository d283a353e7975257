"""Suites that were written for ``celery.contrib.pytest``, with and without ``--kubemq-celery``."""

import os
import sys

import pytest

pytest_plugins = ["pytester"]

# Pants gives a relative path, and pytester changes directory.
PYTHON_PATH = os.pathsep.join(map(os.path.abspath, sys.path))

TASKS = """
import time
from celery import shared_task

@shared_task
def add(x, y, seconds=0):
    time.sleep(seconds)
    return x + y
"""
SUITE = """
import celery, pytest
from tasks import add

@pytest.fixture(scope="session")
def celery_config():
    return {"broker_url": "filesystem://", "result_backend": "file:///no/such/folder"}

def test_a_task_runs(celery_app, celery_worker):
    assert add.delay(1, 2).get(timeout=30) == 3
    assert celery_app.conf.broker_url.startswith("kubemq://")

@pytest.mark.kubemq(only="fake")
@pytest.mark.celery(task_default_queue="marked")
def test_time_moves(celery_worker, kubemq_broker):
    result = add.apply_async((1, 2), countdown=86400)
    kubemq_broker.advance(86000)
    assert not result.ready()
    kubemq_broker.advance(400)
    assert result.result == 3
    assert [task.queue for task in kubemq_broker.tasks()] == ["marked"]

def test_the_app_alone_does_not_become_current(celery_app):
    assert celery.current_app._get_current_object() is not celery_app

def test_the_sessions_worker_serves_a_tests_app(celery_app, celery_session_worker):
    assert celery_app.send_task(add.name, (2, 2)).get(timeout=30) == 4

def test_a_tests_own_worker_stops_alone(celery_worker):
    assert add.delay(2, 3).get(timeout=30) == 5

@pytest.mark.kubemq(only="fake")
def test_time_moves_for_the_sessions_worker(celery_session_worker, kubemq_broker):
    result = add.apply_async((3, 3), countdown=3600)
    kubemq_broker.advance(3600)
    assert result.result == 6

@pytest.mark.kubemq(max_delay_seconds=60)
def test_the_sessions_broker_takes_no_settings(celery_session_worker):
    pass

class TestAProjectsOwnFixtures:
    @pytest.fixture
    def celery_app(self):
        return celery.Celery("shop", broker="filesystem://", set_as_current=False)

    @pytest.fixture(scope="class")
    def celery_worker_parameters(self):
        return {"queues": ["mail"], "concurrency": 2, "perform_ping_check": False}

    @pytest.fixture(scope="class")
    def celery_worker_pool(self):
        return "threads"

    def test_they_are_used(self, celery_app, celery_worker):
        unserved, served = (add.apply_async((1, 1, 0.2), queue=each) for each in ("post", "mail"))
        celery_worker.wait_until_idle(30)
        assert (unserved.state, served.state) == ("PENDING", "SUCCESS")
"""
BY_HAND = """
import pytest
from tasks import add

@pytest.fixture(scope="session")
def celery_config(kubemq_session_url):
    return {"broker_url": kubemq_session_url, "result_backend": kubemq_session_url}

def test_the_test_has_that_broker(celery_worker, kubemq_broker):
    result = add.delay(1, 2)
    assert result.get(timeout=30) == 3
    assert result.id in [task.id for task in kubemq_broker.tasks()]
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on some source, in a process that has only the plugins that it is given."""
    monkeypatch.delenv("PYTEST_KUBEMQ", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", PYTHON_PATH)

    def run(source, *options):
        pytester.makepyfile(tasks=TASKS, test_suite=source)
        return pytester.runpytest_subprocess("-p", "pytest_kubemq", *options)

    return run


@pytest.mark.kubemq(only="fake")
def test_the_flag_is_enough(run):
    result = run(SUITE, "--kubemq-celery")
    result.assert_outcomes(passed=7, errors=1)
    result.stdout.fnmatch_lines(["*cannot set max_delay_seconds on the session's broker*"])


def test_so_is_the_ini_setting_on_a_shared_server(run, pytester, kubemq_broker):
    pytester.makeini("[pytest]\nkubemq_celery = true")
    pytester.makeconftest("pytest_plugins = ['celery.contrib.pytest']")
    options = [f"--kubemq={kubemq_broker.address}", f"--kubemq-profile={kubemq_broker.profile}"]
    run(SUITE, *options, "-k", "not settings").assert_outcomes(passed=5, skipped=2)


@pytest.mark.kubemq(only="fake")
def test_without_the_flag_celery_config_can_name_the_sessions_broker(run):
    run(BY_HAND, "-p", "celery.contrib.pytest", "-p", "kubemq_celery").assert_outcomes(passed=1)


@pytest.mark.parametrize("line", ["kubemq_celery = perhaps", "kubemq_result_backend = redis"])
def test_a_bad_setting_is_named(pytester, monkeypatch, line):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    name, value = line.split(" = ")
    pytester.makeini(f"[pytest]\n{line}")
    with pytest.raises(pytest.UsageError, match=f"the ini setting {name}: .*{value}"):
        pytester.parseconfigure("-p", "pytest_kubemq")
