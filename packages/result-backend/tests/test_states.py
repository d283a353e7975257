import itertools
import os
import signal
import threading
from datetime import timedelta

import pytest
from celery import states
from celery.app.task import Context
from celery.backends.base import BaseKeyValueStoreBackend
from celery.exceptions import SoftTimeLimitExceeded, TimeoutError

from kubemq_celery_backend._wait import freshness
from kubemq_celery_common import KubeMQWarning
from kubemq_celery_common.errors import warn_once


def test_an_unknown_task_is_pending(app):
    result = app.AsyncResult("unknown")
    assert (result.state, result.ready(), result.result) == (states.PENDING, False, None)
    assert not app.backend.task_result_exists("unknown")


def test_a_result_can_be_read_any_number_of_times(make_app, writer):
    writer.mark_as_done("t", 10)
    assert [make_app().AsyncResult("t").get(timeout=10) for _ in range(5)] == [10] * 5
    assert writer.task_result_exists("t")


def test_a_reader_sees_each_state_once_it_is_stored(app, make_app):
    result = app.AsyncResult("t")
    assert result.state == states.PENDING
    for state, info in [
        (states.STARTED, None),
        ("PROGRESS", {"done": 1}),
        (states.RETRY, KeyError("again")),
        (states.STARTED, None),
        (states.SUCCESS, 7),
    ]:
        make_app().backend.store_result("t", info, state)
        assert (result.state, repr(result.info)) == (state, repr(info))


def test_busy_readers_never_see_a_step_back(make_app, writer, pool):
    writer.store_result("t", 0, "PROGRESS")
    done = threading.Event()

    def watch():
        backend, seen = make_app().backend, []
        while not done.is_set():
            seen.append(backend.get_result("t"))
        return [*seen, backend.get_result("t")]

    readers = [pool.submit(watch) for _ in range(2)]
    for step in range(1, 61):
        writer.store_result("t", step, "PROGRESS")
    done.set()
    for reader in readers:
        seen = reader.result()
        assert seen == sorted(seen)
        assert seen[-1] == 60


def test_a_success_outlasts_later_states(app, writer):
    writer.mark_as_done("t", 1)
    writer.mark_as_started("t")
    writer.mark_as_failure("t", KeyError())
    writer.mark_as_done("t", 2)
    assert app.AsyncResult("t").get(timeout=10) == 1


def test_a_success_wins_among_writers_that_race(app, writer, together):
    contenders = [states.STARTED, states.RETRY, states.SUCCESS, states.REVOKED, "PROGRESS"]
    for task_id in map(str, range(15)):
        if int(task_id) % 2:
            assert app.AsyncResult(task_id).state == states.PENDING
        together(lambda state, t=task_id: writer.store_result(t, None, state), contenders)
        assert app.AsyncResult(task_id).state == states.SUCCESS


def test_racing_writers_never_leave_a_task_without_a_state(app, writer, together):
    def write_and_read(name):
        seen = set()
        for step in range(15):
            writer.store_result("t", [name, step], "PROGRESS")
            seen.add(app.AsyncResult("t").state)
        return seen

    assert together(write_and_read, "abcd") == [{"PROGRESS"}] * 4
    assert app.AsyncResult("t").info[1] == 14


def test_a_forgotten_task_is_pending_and_its_id_can_be_used_again(make_app, writer):
    writer.mark_as_done("t", 1)
    make_app().AsyncResult("t").forget()
    assert make_app().AsyncResult("t").state == states.PENDING
    writer.mark_as_done("t", 2)
    assert make_app().AsyncResult("t").result == 2


def test_two_ids_never_share_a_result(app, writer):
    ids = ["a.b", "a/b", "a@b", "a b", "a_b", "a..b", "a.b.", "A.B", "*", ">", "\n", "\0", " "]
    ids += ["задача", "отчёт", "x" * 300, "x" * 301, "g", "g:group", "notices"]
    app.GroupResult("g", []).save()
    for number, task_id in enumerate(ids):
        writer.mark_as_done(task_id, number)
    assert [app.AsyncResult(task_id).result for task_id in ids] == list(range(len(ids)))
    assert app.GroupResult.restore("g", app=app).id == "g"


def test_an_empty_id_is_refused(writer):
    with pytest.raises(ValueError, match="must not be empty"):
        writer.mark_as_done("", 1)


def test_prefixes_keep_deployments_apart(make_app, writer, kubemq_prefix):
    writer.mark_as_done("t", 1)
    other = make_app({"result_channel_prefix": f"{kubemq_prefix}other-"})
    assert other.AsyncResult("t").state == states.PENDING


@pytest.mark.filterwarnings("ignore:result_expires asks")
def test_expiries_beyond_the_servers_limit_work(app, make_app):
    for task_id, expires in zip(itertools.count(1), [timedelta(days=1), 0, None, 50000, " 60 "]):
        make_app(result_expires=expires).backend.mark_as_done(task_id, "kept")
        assert app.AsyncResult(task_id).result == "kept"


def test_a_result_expires_and_its_id_can_be_used_again(make_app, writer, kubemq_broker):
    make_app(result_expires=timedelta(seconds=0.3)).backend.mark_as_done("t", 1)
    kubemq_broker.wait_for(lambda: make_app().AsyncResult("t").state == states.PENDING)
    writer.mark_as_done("t", 2)
    assert make_app().AsyncResult("t").result == 2


def test_failures_can_expire_sooner(app, make_app, kubemq_broker):
    backend = make_app(result_failure_expires=0.3).backend
    backend.mark_as_done("good", 1)
    backend.mark_as_failure("bad", KeyError())
    kubemq_broker.wait_for(lambda: app.AsyncResult("bad").state == states.PENDING)
    assert app.AsyncResult("good").result == 1


@pytest.mark.parametrize("expires", [0, None, timedelta(days=2)])
def test_a_wish_beyond_retention_gets_one_warning(make_app, expires):
    warn_once.cache_clear()
    with pytest.warns(KubeMQWarning, match="deletes them after 86400 s") as caught:
        for task_id in "abc":
            make_app(result_expires=expires).backend.mark_as_done(task_id, 1)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_longer_retention_can_be_declared(make_app):
    warn_once.cache_clear()
    backend = make_app({"server_retention": "604800"}, result_expires=timedelta(days=2)).backend
    backend.mark_as_done("t", 1)
    assert backend.get_result("t") == 1


@pytest.mark.kubemq(only="fake", retention_seconds=60)
def test_a_task_that_outlives_retention_still_gets_its_result(app, writer, kubemq_broker):
    writer.mark_as_started("t")
    kubemq_broker.advance(61)
    assert app.AsyncResult("t").state == states.PENDING
    writer.mark_as_done("t", 1)
    assert app.AsyncResult("t").result == 1


@pytest.mark.kubemq(max_number_of_messages=100)
def test_readers_that_arrive_together_all_see_the_result(make_app, writer, together):
    # The first peeks on a channel are not served in turn, and may hide it from each other.
    for task_id in map(str, range(4)):
        writer.mark_as_done(task_id, 5)
        assert together(lambda t: make_app().backend.get_result(t), [task_id] * 8) == [5] * 8


def test_processes_that_start_together_each_make_a_few_calls(make_app, relay, calls, together):
    apps = [make_app(url=relay.url) for _ in range(16)]
    assert set(together(lambda n: apps[n].backend.get_state(str(n)), range(16))) == {"PENDING"}
    assert len(calls) < 16 * 20


def test_unknown_ids_take_no_channels_beyond_the_fixed_ones(app, channels):
    for number in range(100):
        assert app.AsyncResult(f"made-up-{number}").state == states.PENDING
        app.AsyncResult(f"made-up-{number}").forget()
    with pytest.raises(TimeoutError):
        app.AsyncResult("unknown").get(timeout=0.1)
    assert not app.backend.task_result_exists("unknown")
    assert app.GroupResult.restore("unknown", app=app) is None
    app.GroupResult("unknown", []).delete()
    assert len(channels()) <= 17
    assert all("_log_inbox_" in name or "_log_directory_" in name for name in channels())


def test_progress_with_no_state_is_read_as_on_redis(app, make_app, start_waiting):
    @make_app().task(bind=True, shared=False)
    def task(self):
        pass

    task.update_state("t", meta={"done": 1})
    result = app.AsyncResult("t")
    assert (result.ready(), result.state, result.info) == (False, None, {"done": 1})
    waiter = start_waiting(result.get)
    task.update_state("t", meta={"done": 2})
    task.backend.mark_as_done("t", 3)
    assert waiter.result(30) == 3


def test_many_states_are_read_as_airflow_does(app, make_app, writer, relay, calls):
    writer.mark_as_started("begun")
    for number in range(100):
        writer.mark_as_done(str(number), number)
    backend, ids = make_app(url=relay.url).backend, ["begun", "unknown", *map(str, range(100)), "0"]
    assert isinstance(backend, BaseKeyValueStoreBackend)
    values = backend.mget([backend.get_key_for_task(each) for each in ids])
    metas = [value and backend.decode_result(value) for value in values]
    assert [meta and meta["task_id"] for meta in metas] == ["begun", None, *ids[2:]]
    assert [meta["result"] for meta in metas[2:]] == [*range(100), 0]
    assert "QueuesInfo" not in calls
    assert backend.mget([]) == []


def test_any_key_can_be_set_read_and_deleted(app, writer):
    for key in (b"plain", "any text: \u00e9 *"):
        writer.set(key, "one")
        writer.set(key, b"two")
        assert app.backend.get(key) == b"two"
        writer.delete(key)
        assert app.backend.get(key) is None


@pytest.fixture
def unbroken_loops(monkeypatch):
    """A process that is starved of CPU would seem to have left its loop."""
    monkeypatch.setattr(freshness, "_LOOP_GAP", 60)


@pytest.mark.usefixtures("unbroken_loops")
def test_a_loop_over_a_group_reads_few_times_and_the_next_is_fresh(make_app, writer, relay, calls):
    app = make_app(url=relay.url)
    group = app.GroupResult("g", [app.AsyncResult(str(number)) for number in range(400)])
    assert group.completed_count() == 0
    assert calls.count("peek") < 200
    writer.mark_as_done("0", 0)
    assert group.completed_count() == 1


@pytest.mark.usefixtures("unbroken_loops")
def test_revoking_many_ids_takes_about_one_call_each(make_app, writer, relay, calls, own_channels):
    from celery.worker import control, state

    app, ids = make_app(url=relay.url), [f"revoked-{number}" for number in range(300)]
    writer.mark_as_started(ids[0])
    try:
        control.revoke(type("State", (), {"app": app}), ids)
    finally:
        state.revoked.clear()
    assert len(calls) < 2.5 * len(ids)
    assert [writer.get_state(each) for each in ids[:3]] == ["STARTED", "REVOKED", "REVOKED"]
    assert own_channels() == []


def test_polls_are_answered_from_notices_until_the_state_changes(
    make_app, writer, relay, calls, kubemq_broker
):
    result = make_app({"peek_timeout": 3600}, url=relay.url).AsyncResult("t")

    def polls_are_free():
        before = len(calls)
        return not any(result.ready() for _ in range(10)) and len(calls) == before

    kubemq_broker.wait_for(polls_are_free, 30)
    result.backend.mark_as_started("t")
    assert result.state == states.STARTED
    kubemq_broker.wait_for(polls_are_free, 30)
    writer.mark_as_done("t", 1)
    kubemq_broker.wait_for(result.ready)


@pytest.fixture
def time_limit():
    """Handle the signal of Celery's soft time limit as a pool's child does."""

    def strike(number, frame):
        raise SoftTimeLimitExceeded

    before = signal.signal(signal.SIGUSR1, strike)
    yield lambda: os.kill(os.getpid(), signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, before) is strike


@pytest.mark.parametrize("stalled", [False, True])
def test_a_time_limit_strikes_as_soon_as_one_call_has_ended(
    app, make_app, relay, time_limit, stalled
):
    backend, calls = make_app({"connection_timeout": 0.5}, url=relay.url).backend, []
    backend.store_result("t", 0, "PROGRESS")
    over = threading.Event()

    def signal_meanwhile(name, request, forward):
        if name == "send":
            calls.append(name)
            time_limit()
        return over.wait(30) and b"" if stalled else forward()

    relay.on_call = signal_meanwhile
    with pytest.raises(SoftTimeLimitExceeded):
        backend.store_result("t", 1, "PROGRESS")
    over.set()
    assert (calls, app.AsyncResult("t").info) == (["send"], 0 if stalled else 1)


def test_a_chord_s_member_keeps_its_result_for_as_long_as_the_chord_may_last(
    app, make_app, kubemq_broker
):
    backend = make_app(result_expires=0.2, result_chord_expires=600).backend
    backend.store_result("member", 1, states.SUCCESS, request=Context(chord="body"))
    backend.mark_as_done("plain", 1)
    kubemq_broker.wait_for(lambda: app.AsyncResult("plain").state == states.PENDING)
    assert app.AsyncResult("member").result == 1
