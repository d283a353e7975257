"""This backend beside the first release, which runs in a process of its own."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import signals, states
from celery.app.task import Context

PREAMBLE = """
import sys, celery, kubemq_celery_backend
from celery.app.task import Context
assert not hasattr(kubemq_celery_backend, "aget"), "this is not the first release"
options = {"result_channel_prefix": sys.argv[2]}
app = celery.Celery(
    broker="memory://", backend=sys.argv[1], result_backend_transport_options=options
)
backend = app.backend
celery.signals.before_task_publish.connect(lambda body, **_: print(body[0][0]), weak=False)

def finish(number):
    request = Context(id=str(number), group="c", group_index=number, chord=app.signature("body"))
    backend.on_chord_part_return(request, "SUCCESS", number)
"""

PER_TASK = pytest.mark.parametrize("layout", ["per-task"])


@pytest.fixture
def run_released(released, deployment):
    def run(code):
        command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
        command += [deployment.url, deployment.name("result-")]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, released))}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def app(deployment):
    return deployment.new_app(broker_url="memory://")


def finish(app, number):
    request = Context(id=str(number), group="c", group_index=number, chord=app.signature("body"))
    app.backend.on_chord_part_return(request, states.SUCCESS, number)


def test_what_the_release_stored_is_read(app, run_released):
    run_released("""
        backend.mark_as_started("done")
        backend.mark_as_done("done", {"text": "заказ"})
        backend.mark_as_done("LARGE_RESULTS", "x" * 200_000)
        backend.mark_as_failure("failed", KeyError("broken"), "Traceback")
        backend.store_result("busy", 3, "PROGRESS")
        backend.mark_as_done("forgotten", 1)
        backend.forget("forgotten")
        backend.get_state("polled")
        app.GroupResult("g", [app.AsyncResult("done"), app.AsyncResult("LARGE_RESULTS")]).save()
    """)
    assert app.GroupResult.restore("g", app=app).get(30) == [{"text": "заказ"}, "x" * 200_000]
    failed = app.AsyncResult("failed")
    assert (repr(failed.result), failed.traceback) == ("KeyError('broken')", "Traceback")
    found = [app.AsyncResult(each).state for each in ("busy", "forgotten", "polled")]
    assert found == ["PROGRESS", states.PENDING, states.PENDING]
    app.backend.mark_as_done("busy", 4)
    assert app.AsyncResult("busy").result == 4


def test_a_waiter_finds_a_result_that_the_release_does_not_announce(app, run_released):
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(app.AsyncResult("t").get, 60, on_interval=waiting.set)
        assert waiting.wait(30)
        run_released("backend.mark_as_done('t', 1)")
        assert waiter.result() == 1


def test_a_chord_that_the_release_began_is_finished(app, run_released):
    bodies = []

    def note(body, **_):
        bodies.append(body[0][0])

    signals.before_task_publish.connect(note, sender="body")
    finish(app, 1)
    assert run_released("finish(0); backend.set_chord_size('c', 4); finish(3)") == ""
    finish(app, 2)
    assert bodies == [[0, 1, 2, 3]]


@PER_TASK
def test_the_release_reads_what_is_stored_per_task_and_finishes_a_chord(app, run_released):
    for step in range(3):
        app.backend.store_result("t", step, "PROGRESS")
    app.backend.mark_as_done("t", "done")
    app.backend.apply_chord(("c", []), None)
    app.backend.set_chord_size("c", 2)
    finish(app, 0)
    finish(app, 0)  # This one locks the gate, and reads the log.
    assert run_released("print(app.AsyncResult('t').get(30)); finish(1)") == "done\n[0, 1]"
