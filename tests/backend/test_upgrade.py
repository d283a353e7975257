"""Importing what earlier releases stored. Each runs in a process of its own, from git's history."""

import os
import random
import subprocess
import sys
import tarfile

import pytest
from celery import signals, states
from celery.app.task import Context

from kubemq_celery_backend.upgrade import import_earlier
from tests.support.deployment import APP, ROOT

FIRST, SECOND = "d475748", "aa551f5"
MEMBERS = 130

PROGRAM = f"""
import random, sys, celery, kubemq_celery_backend
from celery.app.task import Context
assert sys.argv[4] in kubemq_celery_backend.__file__
options = {{"result_channel_prefix": sys.argv[2]}}
if sys.argv[3] == "shared":
    options["result_layout"] = "shared"
    from kubemq_celery_backend import _shards
    _shards._PACK_AT, _shards._CHECK_ONE_IN, _shards.INLINE_BYTES = 8, 1, 1000
app = celery.Celery(
    broker="memory://localhost", backend=sys.argv[1], result_backend_transport_options=options
)
backend = app.backend

def finish(group, number, result):
    body = app.signature("body")
    request = Context(id=str(number), group=group, group_index=number, chord=body)
    backend.on_chord_part_return(request, "SUCCESS", result)

backend.mark_as_started("done")
backend.mark_as_done("done", {{"text": "заказ"}})
backend.mark_as_failure("done", KeyError("a second delivery"))
backend.mark_as_done("LARGE_RESULTS", "x" * 200_000)
backend.mark_as_done("an ID / with anything", 1)
backend.mark_as_failure("failed", KeyError("broken"), "Traceback")
for step in range(4):
    backend.store_result("busy", step, "PROGRESS")
backend.mark_as_done("forgotten", 1)
backend.forget("forgotten")
backend.get_state("polled")
app.GroupResult("g", [app.AsyncResult("done"), app.AsyncResult("LARGE_RESULTS")]).save()
for number in range(60):
    backend.mark_as_done(f"t{{number}}", random.Random(number).randbytes(200).hex())

for group, size in [("half", {MEMBERS}), ("fired", 1)]:
    backend.apply_chord((group, []), None)
    backend.set_chord_size(group, size)
backend.add_to_chord("half", None)
for number in range({MEMBERS} - 1):
    finish("half", number, "x" * 40_000 if number == 7 else number)
finish("fired", 0, 0)
"""
TASKS = ["done", "LARGE_RESULTS", "an ID / with anything", "failed", "busy", "forgotten", "polled"]
TASKS += [f"t{number}" for number in range(60)]


@pytest.fixture
def store_with(deployment, tmp_path):
    def run(commit, layout):
        archive, folder = tmp_path / "released.tar", tmp_path / "released"
        subprocess.run(["git", "archive", "-o", archive, commit, "packages"], cwd=ROOT, check=True)
        with tarfile.open(archive) as packages:
            packages.extractall(folder, filter="data")
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folder.glob("packages/*/src")))}
        command = [sys.executable, "-c", PROGRAM, deployment.url, deployment.name("result-")]
        command += [layout, folder]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture
def app(deployment):
    return deployment.new_app(broker_url="memory://")


def assert_read_whole(app):
    assert app.GroupResult.restore("g", app=app).get(30) == [{"text": "заказ"}, "x" * 200_000]
    failed = app.AsyncResult("failed")
    assert (repr(failed.result), failed.traceback) == ("KeyError('broken')", "Traceback")
    assert (app.AsyncResult("busy").info, app.AsyncResult("an ID / with anything").info) == (3, 1)
    assert {app.AsyncResult(each).state for each in ("forgotten", "polled")} == {states.PENDING}
    for number in range(60):
        assert app.AsyncResult(f"t{number}").result == random.Random(number).randbytes(200).hex()
    bodies = []

    def note(body, **_):
        bodies.append(body[0][0])

    signals.before_task_publish.connect(note, sender="body")
    for group, number in [("fired", 0), ("half", 0), ("half", MEMBERS - 1), ("half", MEMBERS)]:
        assert bodies == []
        body = app.signature("body", task_id="body")
        request = Context(id=str(number), group=group, group_index=number, chord=body)
        app.backend.on_chord_part_return(request, states.SUCCESS, number)
    assert bodies == [["x" * 40_000 if number == 7 else number for number in range(MEMBERS + 1)]]
    assert app.AsyncResult("body").state == states.PENDING


@pytest.mark.kubemq(profile="community")
@pytest.mark.parametrize(
    ("commit", "layout"), [(FIRST, "per-task"), (SECOND, "per-task"), (SECOND, "shared")]
)
def test_what_a_release_stored_is_read_whole(app, store_with, commit, layout):
    store_with(commit, layout)
    if layout == "per-task":
        # The server lists this channel without its last letter.
        (problem,) = import_earlier(app).problems
        assert "LARGE_RESULT' is listed but empty" in problem
    assert import_earlier(app, tasks=["LARGE_RESULTS"] * (layout == "per-task")).problems == []
    assert_read_whole(app)
    app.AsyncResult("t0").forget()
    import_earlier(app)
    assert app.AsyncResult("t0").state == states.PENDING


@pytest.mark.kubemq(only="fake", profile="current")
@pytest.mark.parametrize("lists", [True, False])
def test_the_command_needs_ids_only_if_the_server_cannot_list_its_channels(
    deployment, store_with, tmp_path, kubemq_broker, lists
):
    store_with(FIRST, "per-task")
    options = {"result_channel_prefix": deployment.name("result-"), "connection_timeout": 3}
    deployment.configure(broker_url="memory://", result_backend_transport_options=options)
    arguments = ["-A", APP]
    if not lists:
        kubemq_broker.refuse_listings(10**6)
        assert "cannot list its channels" in import_earlier(deployment.app).problems[0]
        (tmp_path / "tasks").write_text("\n".join(TASKS))
        (tmp_path / "groups").write_text("g\nhalf\nfired\n")
        arguments += ["--tasks", f"{tmp_path}/tasks", "--groups", f"{tmp_path}/groups"]
    output = deployment.script(
        f"import runpy, sys; sys.argv[1:] = {arguments}\n"
        "runpy.run_module('kubemq_celery_backend.upgrade', run_name='__main__')"
    )
    assert "Imported" in output
    assert_read_whole(deployment.app)
