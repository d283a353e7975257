"""On a server that can delete channels, which only the fake can."""

import threading

import grpc
import pytest
from celery import signals, states

from kubemq_celery_backend import _value_channel

pytestmark = [
    pytest.mark.kubemq(channel_management=True, only="fake"),
    pytest.mark.parametrize("layout", ["per-task"]),
]


@pytest.fixture
def app(make_app, relay):
    app = make_app(url=relay.url)
    assert app.backend._store.client.list_channels() == {}  # A deletion would not wait for this.
    return app


def apply(app, size):
    app.backend.apply_chord(("g", []), None)
    app.backend.set_chord_size("g", size)


@pytest.mark.parametrize("surveys", [True, False])
def test_what_is_forgotten_leaves_no_channel(app, relay, channels, surveys):
    def lack_surveys(name, request, forward):
        if name == "survey" and not surveys:
            raise relay.Cut(grpc.StatusCode.UNIMPLEMENTED)
        return forward()

    relay.on_call = lack_surveys
    app.backend.mark_as_done("t", 1)
    group = app.GroupResult("g", [app.AsyncResult("t"), app.AsyncResult("unknown")]).save()
    assert len(channels()) == 2
    group.forget()
    group.delete()
    assert channels() == []
    assert app.AsyncResult("t").state == states.PENDING
    assert len(channels()) == (0 if surveys else 1)
    app.backend.mark_as_done("t", 2)
    assert app.AsyncResult("t").result == 2


def test_a_result_is_forgotten_even_if_its_deletion_is_denied(app, relay, caplog):
    def deny(name, request, forward):
        if name == "SendRequest":
            raise relay.Cut(grpc.StatusCode.PERMISSION_DENIED)
        return forward()

    app.backend.mark_as_done("t", 1)
    relay.on_call = deny
    app.AsyncResult("t").forget()
    assert app.AsyncResult("t").state == states.PENDING
    assert "stays until the server's retention is over" in caplog.text


def test_a_stalled_writer_does_not_remove_a_result_from_a_new_channel(
    app, stall_removal, pool, monkeypatch
):
    monkeypatch.setattr(_value_channel, "_WRITER_DOUBT", 0.1)
    app.backend.mark_as_started("t")
    stall = stall_removal()
    stalled = pool.submit(app.backend.store_result, "t", None, "SLOW")
    assert stall.reached.wait(30)
    app.AsyncResult("t").forget()
    app.backend.mark_as_done("t", 1)
    stall.resume.set()
    stalled.result(30)
    assert app.AsyncResult("t").result == 1


def test_a_finished_chord_leaves_no_channel_and_fires_once(app, report, bodies, channels):
    apply(app, 2)
    report(app, 0, "a")
    report(app, 0, "again")
    assert len(channels()) == 3
    report(app, 1, "b")
    assert channels() == []
    report(app, 0, "late")
    report(app, 1, "late")
    assert bodies == [["a", "b"]]


def test_a_chord_that_is_applied_again_while_it_fires_runs_again(app, relay, report, bodies, pool):
    second_run, looked = [], threading.Semaphore(0)

    def count_looks(name, request, forward):
        if name == "peek" and "gate" in request.Channel:
            looked.release()
        return forward()

    def run(result):
        apply(app, 1)
        report(app, 0, result)

    def run_again(**_):
        if not second_run:
            relay.on_call = count_looks
            second_run.append(pool.submit(run, "second"))
            assert all(looked.acquire(timeout=30) for _ in range(2))

    signals.after_task_publish.connect(run_again)
    run("first")
    second_run[0].result(30)
    assert bodies == [["first"], ["second"]]
