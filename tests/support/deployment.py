"""Real ``celery`` processes and a producer app, set up alike."""

import contextlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from celery import Celery
from kombu.exceptions import ChannelError

import kubemq_celery  # noqa: F401
from kubemq_celery._commands.connecting import connect
from kubemq_celery._store import counts
from kubemq_celery._store.readers import visit

from . import pace, tasks  # noqa: F401
from .template import Forked

ROOT = Path(__file__).parents[2]
APP = "tests.support.worker_app"
_CELERY = ("-m", "tests.support.cli")


def wait_until(condition, timeout=60, describe=lambda: "", progress=lambda: None, pause=0.02):
    """Return the condition's first true value. It fails if `progress` stands still too long."""
    reached, deadline = progress(), time.monotonic() + timeout
    asked = time.thread_time()
    while not (value := condition()):
        if (now := progress()) != reached:
            reached, deadline = now, time.monotonic() + timeout
        assert time.monotonic() < deadline, f"still false after {timeout} s\n{describe()}"
        # A costly condition must not take the processor from what it is waiting for.
        time.sleep(pause and max(pause, min(10 * (time.thread_time() - asked), 0.2)))
        asked = time.thread_time()
    return value


def after(seconds):
    """Return a condition that time has passed."""
    moment = time.monotonic() + seconds
    return lambda: time.monotonic() > moment


def sized(name, quick, full):
    """Run a test small, and at full size among the slow ones."""
    return pytest.mark.parametrize(name, [quick, pytest.param(full, marks=pytest.mark.slow)])


def _may_fork(arguments, env):
    """Green pools must come before all imports, and benchmarks measure the start too."""
    is_celery = tuple(arguments[: len(_CELERY)]) == _CELERY
    is_plain = {"gevent", "eventlet", "flower"}.isdisjoint(arguments)
    return is_celery and is_plain and {"TEST_TIMINGS", "PYTEST_CURRENT_TEST"} <= env.keys()


class Process:
    """A Python command in a process group of its own."""

    def __init__(self, name, arguments, folder, env):
        self.name = name
        self._log = folder / f"{name}.log"
        self._ready = folder / f"{name}.ready"
        env = {**env, "TEST_READY": str(self._ready)}
        with self._log.open("w") as log:
            if _may_fork(arguments, env):
                self.popen = Forked(arguments[len(_CELERY) :], ROOT, env, self._log)
            else:
                self.popen = subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=ROOT,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def wait_ready(self):
        wait_until(lambda: self._ready.exists() or not self.alive, describe=lambda: self.log)
        assert self._ready.exists(), self.log
        return self

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def stop(self):
        """Ask for a warm shutdown, and wait for it."""
        self.popen.terminate()
        return self.wait()

    def signal(self, number):
        os.killpg(self.popen.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.wait()


class Deployment:
    """Call `configure` before `app` or `worker`. Channel names start with `prefix`."""

    def __init__(self, url, prefix, folder):
        self.url, self.prefix, self.folder = url, prefix, folder
        self.queue = self.name("celery")
        self.config = {
            "broker_url": url,
            "broker_connection_retry_on_startup": True,
            "task_default_queue": self.queue,
            "control_exchange": self.name("control"),
            "event_exchange": self.name("events"),
        }
        self.processes = []
        self._apps = []
        self._app = None
        self._numbers = itertools.count(1)
        self._ledger = folder / "ledger"
        self._ledger.touch()
        self._entries, self._read_up_to = defaultdict(list), 0

    def name(self, name):
        return f"{self.prefix}{name}"

    def configure(self, **config):
        self.config.update(config)
        self._app = None

    @property
    def app(self):
        self._app = self._app or self.new_app()
        return self._app

    def new_app(self, **config):
        app = Celery("tests", set_as_current=False)
        app.conf.update({**self.config, **config})
        self._apps.append(app)
        return app

    def send(self, task, *args, **options):
        return self.app.tasks[task].apply_async(args, **options)

    def celery(self, *arguments, name=None, **config):
        """Start a ``celery`` command. Keywords are settings for that process alone."""
        name = name or f"{arguments[0]}{next(self._numbers)}"
        return self._python(name, *_CELERY, "-A", APP, *arguments, **config)

    def script(self, source, **config):
        """Run Python that has the app as `app` and its tasks, and return what it printed."""
        source = f"from {APP} import app\nfrom tests.support.tasks import *\n{source}"
        process = self._python(f"script{next(self._numbers)}", "-c", source, **config)
        assert process.wait() == 0, process.log
        return process.log

    def _python(self, name, *arguments, release=(), env=(), **config):
        """`release` is the source folders of another release, to run instead of this one."""
        path = self.folder / f"{name}.config"
        path.write_bytes(pickle.dumps({**self.config, **config}))
        env = {**os.environ, **dict(env), "C_FORCE_ROOT": "1"}
        env.update(TEST_CONFIG=str(path), TEST_LEDGER=str(self._ledger))
        if release:
            env["PYTHONPATH"] = os.pathsep.join(map(str, release))
        else:
            env.update(pace.as_environment())
        self.processes.append(process := Process(name, arguments, self.folder, env))
        return process

    def run(self, *arguments, **config):
        """Run a ``celery`` command to its end, and return its exit status and output."""
        process = self.celery(*arguments, **config)
        return process.wait(), process.log

    def worker(self, *arguments, pool="prefork", concurrency=2, wait=True, mingle=False, **config):
        name = f"w{next(self._numbers)}@test"
        options = ["-n", name, "-P", pool, "-c", str(concurrency), "-l", "info"]
        options += [] if mingle else ["--without-mingle"]
        process = self.celery("worker", *options, *arguments, name=name, **config)
        return process.wait_ready() if wait else process

    def workers(self, count, *arguments, **options):
        started = [self.worker(*arguments, wait=False, **options) for _ in range(count)]
        return [worker.wait_ready() for worker in started]

    def entries(self, event="end"):
        """Return the ledger's entries of one kind, in the order they were written."""
        with self._ledger.open("rb") as ledger:
            ledger.seek(self._read_up_to)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), ledger):
                self._read_up_to += len(line)
                entry = json.loads(line)
                self._entries[entry["event"]].append(entry)
        return self._entries[event].copy()

    def ran(self, event="end"):
        return [entry["key"] for entry in self.entries(event)]

    def wait_for(self, condition, timeout=60):
        return wait_until(condition, timeout, self.logs, lambda: self._ledger.stat().st_size)

    def wait_for_count(self, count, event="end", timeout=60):
        self.wait_for(lambda: len(self.entries(event)) >= count, timeout)
        return self.entries(event)

    def size(self, queue=None):
        with self.app.connection_for_write() as connection, contextlib.suppress(ChannelError):
            channel = connection.default_channel
            return channel.queue_declare(queue or self.queue, passive=True).message_count
        return 0  # Nothing has made the queue yet.

    def wait_for_size(self, count, queue=None):
        """For a moment, a count can include a pad, or a task whose take is under way."""
        self.wait_for(lambda: self.size(queue) == count)

    def counts(self, queue=None):
        """Return a queue's row of ``celery kubemq queues``."""
        with visit(connect(self.app)) as visitor:
            fleet = counts.reports(visitor.claims.member)
            return counts.count(visitor, [queue or self.queue], fleet)[0]

    def logs(self):
        return "\n".join(f"--- {each.name}\n{each.log[-3000:]}" for each in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
        for app in self._apps:
            app.close()
