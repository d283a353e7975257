import itertools
import os
import signal
import threading
from datetime import timedelta

import pytest
from celery import states
from celery.exceptions import SoftTimeLimitExceeded, TimeoutError

from kubemq_celery_backend import _value_channel
from kubemq_celery_common import ConnectionFailed, KubeMQError, KubeMQWarning
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message


def record(channel, kind, body=b"", version="1"):
    return Message(channel, body, {"format": version}, kind)


def test_an_unknown_task_is_pending(app):
    result = app.AsyncResult("unknown")
    assert (result.state, result.ready(), result.result) == (states.PENDING, False, None)
    assert not app.backend.task_result_exists("unknown")


def test_a_result_can_be_read_any_number_of_times(make_app, writer):
    writer.mark_as_done("t", 10)
    assert [make_app().AsyncResult("t").get(timeout=10) for _ in range(5)] == [10] * 5
    assert writer.task_result_exists("t")


@pytest.mark.parametrize("layout", ["per-task"])
def test_a_result_is_one_message_on_the_channel_of_its_task(writer, client, kubemq_prefix):
    writer.mark_as_started("t")
    writer.mark_as_done("t", 10)
    (message,) = client.peek(f"{kubemq_prefix}t")
    assert (message.metadata, message.tags) == ("final", {"format": "1", "lifetime": "86400.0"})
    assert writer.decode(message.body)["result"] == 10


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


@pytest.mark.parametrize("layout", ["per-task"])
def test_progress_leaves_only_the_latest_state(writer, client, kubemq_prefix):
    for step in range(100):
        writer.store_result("t", step, "PROGRESS")
    kept = [each for each in client.peek(f"{kubemq_prefix}t", 100) if each.metadata != "marker"]
    assert [writer.decode(each.body)["result"] for each in kept] == [99]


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


@pytest.mark.parametrize("layout", ["per-task"])
def test_the_next_writer_finishes_for_one_that_died(app, writer, client, kubemq_prefix):
    writer.mark_as_started("t")
    success = writer.encode({"status": states.SUCCESS, "result": 5}).encode()
    client.send(record(f"{kubemq_prefix}t", "final", success))
    writer.mark_as_failure("t", KeyError("worker lost"))
    assert app.AsyncResult("t").get(timeout=10) == 5


@pytest.mark.parametrize("layout", ["per-task"])
def test_a_success_that_was_stored_twice_is_read_and_forgotten_once(
    make_app, writer, client, kubemq_prefix
):
    writer.mark_as_done("t", 1)
    client.send(*client.peek(f"{kubemq_prefix}t"))
    assert make_app().AsyncResult("t").get(timeout=10) == 1
    make_app().AsyncResult("t").forget()
    assert make_app().AsyncResult("t").state == states.PENDING


@pytest.mark.parametrize("layout", ["per-task"])
def test_a_write_gets_past_any_number_of_markers(app, writer, client, kubemq_prefix):
    writer.mark_as_started("t")
    client.send_batch(record(f"{kubemq_prefix}t", "marker") for _ in range(140))
    writer.mark_as_done("t", 5)
    assert app.AsyncResult("t").result == 5


def test_a_forgotten_task_is_pending_and_its_id_can_be_used_again(make_app, writer):
    writer.mark_as_done("t", 1)
    make_app().AsyncResult("t").forget()
    assert make_app().AsyncResult("t").state == states.PENDING
    writer.mark_as_done("t", 2)
    assert make_app().AsyncResult("t").result == 2


def test_reads_create_nothing(app, channels):
    for number in range(300):
        assert app.AsyncResult(f"made-up-{number}").state == states.PENDING
    result = app.AsyncResult("unknown")
    result.forget()
    with pytest.raises(TimeoutError):
        result.get(timeout=0.1)
    assert not app.backend.task_result_exists("unknown")
    assert app.GroupResult.restore("unknown", app=app) is None
    app.GroupResult("unknown", []).delete()
    assert channels() == []


@pytest.mark.kubemq(only="fake", retention_seconds=60)
def test_reading_an_old_id_stores_nothing(app, writer, kubemq_broker):
    writer.mark_as_started("t")
    writer.mark_as_done("t", "x" * 100_000)
    kubemq_broker.advance(61)
    assert app.AsyncResult("t").state == states.PENDING
    app.AsyncResult("t").forget()
    assert kubemq_broker.waiting() == []


def test_a_loop_over_a_group_takes_few_surveys_and_the_next_is_fresh(make_app, writer, relay):
    calls = []
    relay.on_call = lambda name, request, forward: calls.append(name) or forward()
    app = make_app(url=relay.url)
    group = app.GroupResult("g", [app.AsyncResult(str(number)) for number in range(200)])
    assert group.completed_count() == 0
    assert calls.count("survey") < 50
    writer.mark_as_done("0", 0)
    assert group.completed_count() == 1


def test_a_task_can_move_between_layouts(app, make_app, writer, other_layout):
    other = make_app(other_layout).backend
    steps = [(writer, states.STARTED), (other, "PROGRESS"), (writer, "MORE"), (other, "SUCCESS")]
    for backend, state in steps:
        backend.store_result("t", None, state)
        assert [each.get_task_meta("t", False)["status"] for each in (writer, other)] == [state] * 2
    writer.mark_as_failure("t", KeyError())
    assert app.AsyncResult("t").state == states.SUCCESS
    app.AsyncResult("t").forget()
    assert [each.get_state("t") for each in (writer, other)] == [states.PENDING] * 2
    writer.mark_as_done("t", 2)
    assert other.get_result("t") == 2


@pytest.mark.parametrize("layout", ["per-task"])
@pytest.mark.parametrize(
    "later", [["SUCCESS"], ["FAILURE"], ["PROGRESS"], ["PROGRESS", "SUCCESS"]], ids="-".join
)
def test_a_state_stands_against_a_writer_that_stalled_and_then_died(
    app, make_app, writer, relay, stall_removal, pool, monkeypatch, later
):
    monkeypatch.setattr(_value_channel, "_TURN", 0.1)
    writer.mark_as_started("t")
    slow = make_app({"retry_policy": {"max_retries": 0}}, url=relay.url).backend
    stall = stall_removal(then_die=True)
    stalled = pool.submit(slow.store_result, "t", None, "SLOW")
    assert stall.reached.wait(30)
    for state in later:
        writer.store_result("t", KeyError() if state == "FAILURE" else None, state)
    stall.resume.set()
    stalled.exception(30)
    assert app.AsyncResult("t").state == later[-1]
    app.AsyncResult("t").forget()
    assert app.AsyncResult("t").state == states.PENDING


@pytest.mark.parametrize("layout", ["per-task"])
def test_a_write_that_gets_nowhere_ends(make_app, writer, relay, monkeypatch):
    monkeypatch.setattr(_value_channel, "_TURN", 0.1)
    writer.mark_as_started("t")
    relay.on_call = lambda name, request, forward: b"" if name == "take" else forward()
    options = {"connection_timeout": 0.5, "retry_policy": {"timeout": 0.1}}
    with pytest.raises(ConnectionFailed, match=r"did not end within 0\.8 s"):
        make_app(options, url=relay.url).backend.mark_as_done("t", 1)


def test_a_time_limit_strikes_only_once_the_write_is_over(app, make_app, relay):
    def strike(number, frame):
        raise SoftTimeLimitExceeded

    def signal_meanwhile(name, request, forward):
        os.kill(os.getpid(), signal.SIGUSR1)
        return forward()

    relay.on_call = signal_meanwhile
    before = signal.signal(signal.SIGUSR1, strike)
    try:
        for step in range(2):
            with pytest.raises(SoftTimeLimitExceeded):
                make_app(url=relay.url).backend.store_result("t", step, "PROGRESS")
            assert (app.AsyncResult("t").info, signal.getsignal(signal.SIGUSR1)) == (step, strike)
    finally:
        signal.signal(signal.SIGUSR1, before)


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


@pytest.mark.parametrize(
    ("version", "complaint"), [("3", "format 3.*Upgrade"), ("", "did not write")]
)
def test_an_unknown_format_is_refused(app, client, kubemq_prefix, version, complaint):
    client.send(record(f"{kubemq_prefix}t", "final", b"{}", version))
    with pytest.raises(KubeMQError, match=complaint):
        app.AsyncResult("t").get(timeout=10)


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


@pytest.mark.parametrize("layout", ["per-task"])
def test_readers_that_arrive_together_all_see_the_result(
    app, writer, client, kubemq_prefix, together
):
    # The first peeks on a channel are not served in turn, and may hide it from each other.
    success = writer.encode({"status": states.SUCCESS, "result": 5}).encode()
    for task_id in map(str, range(20)):
        client.send(record(f"{kubemq_prefix}{task_id}", "final", success))
        metas = together(lambda t: app.backend.get_task_meta(t, cache=False), [task_id] * 8)
        assert [meta["result"] for meta in metas] == [5] * 8
