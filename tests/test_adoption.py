"""What people meet when they bring an app that they already have."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import pytest
from celery import Celery
from celery.bin.celery import celery as celery_command
from click.testing import CliRunner
from kombu import Connection

from kubemq_celery_common import ConfigurationError

DJANGO_SETTINGS = """
SECRET_KEY = "for this test only"
INSTALLED_APPS = ["django_celery_results", "django_celery_beat"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite"}}}}
CELERY_BROKER_URL = "{url}"
CELERY_RESULT_BACKEND = "django-db"
"""
DJANGO_APP = """
import os, celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
app = celery.Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
"""
PRELOADED = """
import gevent.monkey; gevent.monkey.patch_all()
import contextlib, os, sys, celery

app = celery.Celery(broker=sys.argv[1], backend=sys.argv[1])
with contextlib.suppress(celery.exceptions.TimeoutError):
    app.send_task("in the parent").get(timeout=0.1)
for publishes in (False, True):
    if not (pid := os.fork()):
        if publishes:
            app.send_task("in the child")
        sys.exit(7)
    try:
        with gevent.Timeout(30):
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    except gevent.Timeout:
        os.kill(pid, 9)
        raise
app.send_task("in the parent again")
"""


@pytest.fixture
def namespace(kubemq_prefix):
    return f"{kubemq_prefix}prod"


@pytest.fixture
def python(tmp_path):
    def python(*arguments, status=0):
        env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    return python


def test_the_commands_set_django_up(python, kubemq_url, namespace, tmp_path):
    url = f"{kubemq_url}/{namespace}"
    (tmp_path / "settings.py").write_text(DJANGO_SETTINGS.format(url=url))
    (tmp_path / "shop.py").write_text(DJANGO_APP)
    python("-m", "django", "migrate", "--settings=settings", "django_celery_results")
    with Celery(broker=url, set_as_current=False) as producer:
        later = producer.send_task("remind", countdown=3600)

    kubemq = ("-m", "celery", "-A", "shop", "kubemq")
    findings = json.loads(python(*kubemq, "doctor", "--json"))
    assert [each["status"] for each in findings if each["check"] == "backend"] == ["ok"]
    python(*kubemq, "scheduled", "cancel", "--id", later.id)
    with contextlib.closing(sqlite3.connect(tmp_path / "db.sqlite")) as database:
        rows = database.execute("SELECT task_id, status FROM django_celery_results_taskresult")
        assert (later.id, "REVOKED") in rows.fetchall()


def test_a_command_names_a_task_module_that_cannot_be_imported(python, kubemq_url, tmp_path):
    source = f"import celery; app = celery.Celery(broker='{kubemq_url}', include=['missing'])"
    (tmp_path / "shop.py").write_text(source)
    error = python("-m", "celery", "-A", "shop", "kubemq", "queues", status=1)
    assert error.startswith("Error: Cannot load the app") and "'missing'" in error


def test_a_child_of_a_gevent_process_that_has_published_exits(python, kubemq_url, namespace):
    assert python("-c", PRELOADED, f"{kubemq_url}/{namespace}").split() == ["7", "7"]


@pytest.fixture
def migrate(monkeypatch):
    """Runs ``celery migrate`` in this process, where the ``memory://`` broker is."""

    def migrate(source, destination, **settings):
        app = Celery(set_as_current=False)
        app.conf.update(settings)
        monkeypatch.setattr("celery.bin.celery.find_app", lambda name: app)
        monkeypatch.setattr("celery._state._tls.current_app", app)
        arguments = ["-A", "shop", "migrate", "--timeout=0.1", "--limit=1", "--ack-messages"]
        return CliRunner().invoke(celery_command, [*arguments, source, destination])

    return migrate


@pytest.mark.parametrize("given_in", ["the option", "the app's URL", "the command", "an old app"])
def test_migrate_puts_tasks_in_the_namespace(migrate, kubemq_url, namespace, given_in):
    within = f"{kubemq_url}/{namespace}"
    options = {"broker_transport_options": {"namespace": namespace}}
    destination, settings = {
        "the option": (kubemq_url, {"broker_url": kubemq_url, **options}),
        "the app's URL": (kubemq_url, {"broker_url": within}),
        "the command": (within, {"broker_url": f"{kubemq_url}/another"}),
        "an old app": (kubemq_url, {"broker_url": "memory://", **options}),
    }[given_in]
    with Celery(broker="memory://", set_as_current=False) as old:
        sent = old.send_task("remind", queue=namespace)

    result = migrate("memory://", destination, task_default_queue=namespace, **settings)
    assert result.exit_code == 0, result.exception
    with Connection(within) as connection, connection.SimpleQueue(namespace) as queue:
        assert queue.get(timeout=30).headers["id"] == sent.id


def test_migrate_refuses_to_move_tasks_onto_their_own_queue(migrate, kubemq_url, namespace):
    within = f"{kubemq_url}/{namespace}"
    error = migrate(kubemq_url, within, broker_url=within).exception
    assert isinstance(error, ConfigurationError) and "kubemq move" in str(error)
