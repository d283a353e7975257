import subprocess
import sys
import threading

import grpc
import pytest
from celery import uuid
from celery.app.task import Context
from celery.exceptions import TimeoutError

from kubemq_celery_backend._notices import announcer
from kubemq_celery_common import ConnectionFailed

#: With this, a waiter that has settled in can only be woken by a notice.
NEVER_PEEK_AGAIN = {"peek_timeout": 3600}


def group_of(app, size):
    return app.GroupResult("g", [app.AsyncResult(str(number)) for number in range(size)])


def test_a_waiter_is_told_of_the_result(make_app, writer, start_waiting):
    waiter = start_waiting(make_app(NEVER_PEEK_AGAIN).AsyncResult("t").get)
    writer.mark_as_done("t", 10)
    assert waiter.result(30) == 10


def test_a_waiter_is_told_of_a_result_too_large_for_a_notice(make_app, writer, start_waiting):
    waiter = start_waiting(make_app(NEVER_PEEK_AGAIN).AsyncResult("t").get)
    writer.mark_as_done("t", "x" * 100_000)
    assert waiter.result(30) == "x" * 100_000


def test_no_result_slips_by_while_a_waiter_settles_in(make_app, writer, pool):
    app = make_app(NEVER_PEEK_AGAIN)
    for number in range(30):
        waiter = pool.submit(app.AsyncResult(str(number)).get, timeout=60)
        write = threading.Timer(number * 0.0025, writer.mark_as_done, [str(number), number])
        write.start()
        assert waiter.result(30) == number
        write.join()


def test_results_are_found_when_their_notices_are_lost(app, make_app, relay, start_waiting):
    def drop_events(name, request, forward):
        if name == "event":
            raise relay.Cut(grpc.StatusCode.INTERNAL)
        return forward()

    waiter = start_waiting(group_of(app, 50).join_native)
    relay.on_call = drop_events
    writer = make_app(url=relay.url).backend
    for number in range(50):
        writer.mark_as_done(str(number), number)
    assert waiter.result(30) == list(range(50))


def test_the_notices_of_a_chord_s_members_are_gathered_and_all_heard(
    make_app, relay, start_waiting, monkeypatch
):
    monkeypatch.setattr(announcer, "_GATHER_LONGER", 1.5)  # Even a slow machine writes two by then.
    waiter, calls = start_waiting(group_of(make_app(NEVER_PEEK_AGAIN), 40).join_native), []
    relay.on_call = lambda name, request, forward: calls.append(name) or forward()
    writer = make_app(url=relay.url).backend
    for number in range(40):
        value = "x" * 20_000 if number == 7 else number
        writer.store_result(str(number), value, "SUCCESS", request=Context(chord="body"))
    assert waiter.result(30) == [*range(7), "x" * 20_000, *range(8, 40)]
    assert calls.count("event") < 40


EXITING_PROGRAM = """
from celery.app.task import Context

app.backend.store_result("t", 1, "SUCCESS", request=Context(chord="body"))
"""


def test_a_gathered_notice_is_sent_before_its_process_exits(make_app, start_program, start_waiting):
    waiter = start_waiting(make_app(NEVER_PEEK_AGAIN).AsyncResult("t").get)
    assert start_program(EXITING_PROGRAM).wait(60) == 0
    assert waiter.result(30) == 1


def test_waiting_for_a_task_that_was_just_sent_reads_nothing(
    make_app, writer, relay, start_waiting
):
    app, calls = make_app(NEVER_PEEK_AGAIN, url=relay.url), []
    other = start_waiting(app.AsyncResult("other").get)
    relay.on_call = lambda name, request, forward: calls.append(name) or forward()
    result = app.send_task("elsewhere")
    writer.mark_as_done(result.id, 1)
    assert result.get(timeout=30) == 1
    assert "peek" not in calls
    writer.mark_as_done("other", 2)
    assert other.result(30) == 2


def test_a_failure_after_a_success_does_not_reach_the_sender(make_app, writer, start_waiting):
    app = make_app(NEVER_PEEK_AGAIN)
    last = start_waiting(app.AsyncResult("last").get)
    result = app.send_task("elsewhere")
    writer.mark_as_done(result.id, 1)
    writer.mark_as_failure(result.id, KeyError("second delivery"))
    writer.mark_as_done("last", 2)
    assert (last.result(30), result.get(timeout=30)) == (2, 1)


@pytest.mark.parametrize("polls", [1, 3])
def test_get_many_can_stop_at_what_is_ready(app, writer, polls):
    writer.mark_as_done("done", 1)
    writer.mark_as_started("begun")
    ids = ["unknown", "begun", "done"]
    found = dict(app.backend.get_many(ids, interval=0.01, max_iterations=polls))
    assert {task_id: meta["result"] for task_id, meta in found.items()} == {"done": 1}
    begun = app.backend.get_many(ids, None, 0.01, max_iterations=polls, READY_STATES={"STARTED"})
    assert [task_id for task_id, _ in begun] == ["begun"]
    with pytest.raises(TimeoutError):
        list(app.backend.get_many(ids, timeout=0.01, max_iterations=polls + 1))


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_wait_ends_at_its_timeout_and_can_be_repeated(make_app, writer, timeout):
    result = make_app(NEVER_PEEK_AGAIN).AsyncResult("t")
    with pytest.raises(TimeoutError):
        result.get(timeout=timeout)
    writer.mark_as_done("t", 1)
    assert result.get(timeout=timeout) == 1


def test_a_finished_group_beats_a_spent_timeout(app, writer):
    for number in range(30):
        writer.mark_as_done(str(number), number)
    assert group_of(app, 30).get(timeout=0) == list(range(30))
    with pytest.raises(TimeoutError):
        group_of(app, 31).get(timeout=0.1)


def test_on_message_gets_each_state_once(make_app, writer, start_waiting):
    seen = []
    writer.mark_as_started("t")
    app = make_app({"peek_timeout": 0.05})
    waiter = start_waiting(app.AsyncResult("t").get, on_message=seen.append)
    for step in range(20):
        writer.store_result("t", step, "PROGRESS")
    writer.mark_as_done("t", "done")
    assert waiter.result(30) == "done"
    assert [meta["result"] for meta in seen] == [{}, *range(20), "done"]
    assert {meta["task_id"] for meta in seen} == {"t"}


def test_iter_native_yields_results_as_they_come(app, writer):
    results = group_of(app, 3).iter_native(timeout=30)
    for task_id in "201":
        writer.mark_as_done(task_id, int(task_id))
        found, meta = next(results)
        assert (found, meta["result"]) == (task_id, int(task_id))
    assert list(results) == []


def test_a_join_raises_a_failure_without_waiting_for_the_rest(app, writer):
    writer.mark_as_failure("2", KeyError("broken"))
    with pytest.raises(KeyError, match="broken"):
        group_of(app, 3).get(timeout=30)


def test_a_wait_raises_when_an_earlier_link_fails(app, writer, start_waiting):
    waiter = start_waiting(app.AsyncResult("second", parent=app.AsyncResult("first")).get)
    writer.mark_as_failure("first", KeyError("broken"))
    with pytest.raises(KeyError, match="broken"):
        waiter.result(30)


def test_an_earlier_link_s_error_comes_before_the_one_that_it_caused(app, writer, start_waiting):
    result = app.AsyncResult("second", parent=app.AsyncResult("first"))
    waiter = start_waiting(result.get)
    writer.mark_as_failure("first", KeyError("cause"))
    writer.mark_as_failure("second", ValueError("effect"))
    with pytest.raises(KeyError, match="cause"):
        waiter.result(30)


def test_callbacks_run_when_a_group_is_joined(app, writer):
    group, called = group_of(app, 2), []
    group.results[0].then(lambda result: called.append(result.id))
    group.then(lambda result: called.append(result.id))
    writer.mark_as_done("0", 0)
    writer.mark_as_done("1", 1)
    assert group.get(timeout=30) == [0, 1]
    assert called == ["0", "g"]


def test_sixteen_threads_wait_for_one_task(make_app, writer, start_waiting, together):
    app = make_app(NEVER_PEEK_AGAIN)
    shared = app.AsyncResult("t")
    results = [shared] * 8 + [app.AsyncResult("t") for _ in range(8)]
    waiters = together(lambda result: start_waiting(result.get), results)
    writer.mark_as_done("t", 10)
    assert [waiter.result(30) for waiter in waiters] == [10] * 16


FORKS_WAITERS = """
import multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor

options["peek_timeout"] = 3600
fork = multiprocessing.get_context("fork")
settled, waiting = threading.Event(), [fork.Event() for _ in range(3)]

def wait(event):
    return app.AsyncResult("t").get(timeout=60, interval=0.2, on_interval=event.set)

parent = ThreadPoolExecutor().submit(wait, settled)
assert settled.wait(30)
children = [fork.Process(target=lambda e=event: sys.exit(wait(e))) for event in waiting]
for child in children:
    child.start()
print(all(event.wait(30) for event in waiting), flush=True)
for child in children:
    child.join(30)
print(parent.result(30), *(child.exitcode for child in children), flush=True)
"""


def test_forked_processes_wait_for_one_task(writer, start_program):
    program = start_program(FORKS_WAITERS)
    assert program.stdout.readline() == "True\n"
    writer.mark_as_done("t", 10)
    assert program.stdout.readline() == "10 10 10 10\n"


def test_a_large_group_takes_no_thread_for_each_member(app, writer, start_waiting):
    waiter = start_waiting(group_of(app, 300).join_native)
    most = 0
    for number in range(300):
        writer.mark_as_done(str(number), number)
        most = max(most, threading.active_count())
    assert waiter.result(60) == list(range(300))
    assert most < 100


@pytest.mark.parametrize("kill", [False, True])
def test_a_wait_resumes_after_a_restart(make_app, writer, start_waiting, restart, kill):
    writer.mark_as_done("earlier", 1)
    app = make_app(NEVER_PEEK_AGAIN)
    waiter = start_waiting(app.AsyncResult("t").get)
    restart(kill=kill)
    writer.mark_as_done("t", 2)
    assert (waiter.result(30), app.AsyncResult("earlier").get(timeout=30)) == (2, 1)


@pytest.mark.usefixtures("restart")
def test_a_write_and_a_wait_sit_out_an_outage(app, writer, kubemq_broker, pool, caplog):
    kubemq_broker.stop()
    waiter = pool.submit(app.AsyncResult("t").get, timeout=60)
    write = pool.submit(writer.mark_as_done, "t", 1)
    kubemq_broker.wait_for(lambda: "Still waiting" in caplog.text and "Trying again" in caplog.text)
    kubemq_broker.start()
    write.result(30)
    assert waiter.result(30) == 1


@pytest.mark.usefixtures("restart")
def test_an_outage_that_lasts_is_reported(make_app, kubemq_broker):
    app = make_app({"retry_policy": {"max_retries": 1}})
    kubemq_broker.stop()
    with pytest.raises(TimeoutError, match="Cannot reach KubeMQ"):
        app.AsyncResult("t").get(timeout=0.2)
    with pytest.raises(ConnectionFailed):
        app.AsyncResult("t").ready()
    with pytest.raises(ConnectionFailed):
        app.backend.mark_as_done("t", 1)


GEVENT_PROGRAM = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, gevent.event, celery

options = {"result_channel_prefix": sys.argv[2]}
backend = "kubemq_celery_backend:KubeMQResultBackend+" + sys.argv[1]
app = celery.Celery(backend=backend, result_backend_transport_options=options)
called = gevent.event.AsyncResult()
app.AsyncResult("0").then(lambda result: called.set(result.result))
waiters = [gevent.spawn(app.AsyncResult(str(n)).get, timeout=60) for n in range(1, 101)]
gevent.joinall([gevent.spawn(app.backend.mark_as_done, str(n), n) for n in range(101)])
print(sum(waiter.get() for waiter in waiters), called.get(timeout=60))
"""


def test_greenlets_wait_together_and_callbacks_run_unprompted(kubemq_url, kubemq_prefix):
    command = [sys.executable, "-c", GEVENT_PROGRAM, kubemq_url, kubemq_prefix]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["5050", "0"], done.stderr


@pytest.fixture
def sender(make_app, writer, start_waiting):
    """An app that is listening as it sends. Its `hear_all` returns once notices have arrived."""
    app = make_app(NEVER_PEEK_AGAIN)
    last = start_waiting(app.AsyncResult("last").get)
    app.hear_all = lambda: (writer.mark_as_done("last", None), last.result(30))
    return app


@pytest.mark.parametrize("by_sender", [True, False])
def test_the_sender_waits_again_for_a_result_that_was_forgotten(
    sender, make_app, writer, by_sender
):
    result = sender.send_task("elsewhere")
    writer.mark_as_done(result.id, 1)
    (sender if by_sender else make_app()).AsyncResult(result.id).forget()
    sender.hear_all()
    with pytest.raises(TimeoutError):
        result.get(timeout=0.1)


def test_a_task_that_succeeds_twice_has_one_result_everywhere(sender, app, writer):
    result = sender.send_task("elsewhere")
    writer.mark_as_done(result.id, "first")
    writer.mark_as_done(result.id, "second")
    sender.hear_all()
    assert result.get(timeout=30) == app.AsyncResult(result.id).get(timeout=30) == "first"


@pytest.mark.parametrize("origin", ["a name", "a UUID from elsewhere", "this sender"])
def test_an_id_that_is_sent_again_keeps_its_first_result(sender, writer, origin):
    task_id = {"a name": "chosen", "a UUID from elsewhere": uuid()}.get(origin)
    task_id = task_id or sender.send_task("elsewhere").id
    writer.mark_as_done(task_id, "first")
    assert sender.AsyncResult(task_id).get(timeout=30) == "first"
    result = sender.send_task("elsewhere", task_id=task_id)
    writer.mark_as_done(task_id, "second")
    sender.hear_all()
    assert result.get(timeout=30) == "first"


def test_a_second_delivery_s_success_is_not_trusted_if_the_first_notice_was_lost(
    sender, make_app, writer, relay
):
    result = sender.send_task("elsewhere")
    relay.on_call = lambda name, request, forward: b"" if name == "event" else forward()
    make_app(url=relay.url).backend.mark_as_done(result.id, "first")
    writer.mark_as_done(result.id, "second", Context(delivery_info={"redelivered": True}))
    sender.hear_all()
    assert result.get(timeout=30) == "first"


@pytest.mark.parametrize("waits_early", [True, False])
def test_a_redelivery_s_success_stands_though_a_later_one_is_announced_first(
    sender, make_app, writer, relay, start_waiting, waits_early
):
    result, stored = sender.send_task("elsewhere"), threading.Event()
    waiters = [start_waiting(result.get)] if waits_early else []

    def lose_later_events(name, request, forward):
        if name == "event" and stored.is_set():
            return b""
        if name == "send" and b"first" in request.Body and not stored.is_set():
            sender.hear_all()
            waiters.append(start_waiting(sender.AsyncResult(result.id).get))
            stored.set()
        return forward()

    relay.on_call = lose_later_events
    redelivered = Context(delivery_info={"redelivered": True})
    make_app({"connection_timeout": 60}, url=relay.url).backend.mark_as_done(
        result.id, "first", redelivered
    )
    writer.mark_as_done(result.id, "second")
    assert waiters[0].result(30) == "first"


FORKS_WHEN_TOLD = """
import threading
from celery.app.task import Context

options["connection_timeout"] = 60
app.backend.store_result("t", 1, "SUCCESS", request=Context(chord="body"))
input()
if not (child := os.fork()):
    os._exit(0)
sending = any(each.name == "kubemq-notices" for each in threading.enumerate())
print(sending, os.waitpid(child, 0)[1], flush=True)
"""


def test_a_fork_does_not_wait_for_notices_to_be_sent(relay, start_program):
    sending, forked = threading.Event(), threading.Event()

    def hold_events(name, request, forward):
        if name == "event":
            sending.set()
            forked.wait(60)
        return forward()

    relay.on_call = hold_events
    program = start_program(FORKS_WHEN_TOLD, relay.url)
    assert sending.wait(30)
    print(file=program.stdin, flush=True)
    assert program.stdout.readline() == "True 0\n"
    forked.set()
