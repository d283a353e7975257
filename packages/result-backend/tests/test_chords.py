"""Chords with the test in the workers' place, so that it decides who reports when."""

import random
import signal
import threading

import pytest
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import ChordError

from kubemq_celery_backend._store import claims, shard


@pytest.fixture
def app(app):
    """An app that has applied the chord "g"."""
    app.backend.apply_chord(("g", []), None)
    return app


@pytest.fixture
def member(app):
    def request(number, group="g"):
        body = app.signature("body", task_id=f"{group}-body")
        return Context(id=f"{group}{number}", group=group, group_index=number, chord=body)

    return request


@pytest.fixture
def finish(app, report):
    def finish(number, group="g", result=None):
        report(app, number, number if result is None else result, group)

    return finish


def test_the_last_member_fires_the_body_with_results_in_order(app, finish, bodies):
    finish(1)  # Celery gives the size only when it sends the last member.
    app.backend.set_chord_size("g", 3)
    finish(2)
    assert bodies == []
    finish(0)
    assert bodies == [[0, 1, 2]]


def test_a_member_delivered_again_counts_once(app, finish, bodies):
    app.backend.set_chord_size("g", 3)
    finish(0)
    for _ in range(4):
        finish(0, result="again")
    finish(1)
    assert bodies == []
    for number in (2, 2, 0):
        finish(number)
    assert bodies == [[0, 1, 2]]


def test_members_that_finish_together_fire_once(app, finish, bodies, together):
    for group in "abcdefgh":
        app.backend.apply_chord((group, []), None)
        app.backend.set_chord_size(group, 4)
        together(lambda number, group=group: finish(number, group), [0, 1, 2, 3, 3, 0])
    assert bodies == [[0, 1, 2, 3]] * 8


def test_a_member_can_add_members(app, finish, bodies):
    app.backend.set_chord_size("g", 1)
    app.backend.add_to_chord("g", None)
    app.backend.add_to_chord("g", None)
    finish(0)
    finish(1)
    assert bodies == []
    finish(2)
    assert bodies == [[0, 1, 2]]


def test_a_frozen_chord_can_run_again(app, finish, bodies):
    for result in ("first", "second"):
        finish(0, result=result)
        app.backend.set_chord_size("g", 2)
        finish(1, result=result)
    assert bodies == [["first"] * 2, ["second"] * 2]


def test_a_chord_can_run_any_number_of_times_with_its_size_known_first(app, finish, bodies):
    for run in range(4):
        app.backend.set_chord_size("g", 2)
        finish(0, result=str(run))
        finish(1, result=str(run))
    assert bodies == [[str(run)] * 2 for run in range(4)]


@pytest.mark.kubemq(max_number_of_messages=100)
def test_a_chord_can_have_more_members_than_a_peek_can_show(app, finish, bodies):
    app.backend.set_chord_size("g", 250)
    for number in range(250):
        finish(number)
    assert bodies == [list(range(250))]


def test_a_slow_firing_is_not_taken_over(
    app, finish, bodies, relay, make_app, member, pool, monkeypatch
):
    monkeypatch.setattr(claims, "SECONDS", 1.0)
    firing, renewals = threading.Event(), threading.Semaphore(0)

    def count_renewals(name, request, forward):
        reply = forward()
        if name == "send" and request.Tags["kind"] == "claim" and firing.is_set():
            renewals.release()
        return reply

    def take_two_leases(**_):
        if not firing.is_set():
            firing.set()
            assert all(renewals.acquire(timeout=5) for _ in range(7))

    relay.on_call = count_renewals
    slow = make_app(url=relay.url).backend
    app.backend.set_chord_size("g", 1)
    signals.before_task_publish.connect(take_two_leases)
    first = pool.submit(slow.on_chord_part_return, member(0), states.SUCCESS, 0)
    assert firing.wait(30)
    finish(0)
    first.result(30)
    assert bodies == [[0]]


def test_a_failed_member_fails_the_body(app, member, finish, bodies):
    app.backend.set_chord_size("g", 2)
    app.backend.mark_as_failure("g0", KeyError("broken"), request=member(0))
    finish(1)
    with pytest.raises(ChordError, match=r"Dependency g0 raised KeyError\('broken'\)"):
        app.AsyncResult("g-body").get(timeout=10)
    assert bodies == []


def test_an_oversized_member_fails_the_body(make_app, member):
    app = make_app({"max_result_size": 5000})
    app.backend.set_chord_size("g", 1)
    app.backend.on_chord_part_return(member(0), states.SUCCESS, "x" * 5000)
    with pytest.raises(ChordError, match="max_result_size"):
        app.AsyncResult("g-body").get(timeout=10)


DIES_ON_PUBLISHING = """
import signal
from celery.app.task import Context
from kubemq_celery_backend._store import claims

claims.SECONDS = 1.0
celery.signals.before_task_publish.connect(
    lambda **_: os.kill(os.getpid(), signal.SIGKILL), weak=False
)
body = app.signature("body", task_id="g-body")
request = Context(id="g0", group="g", group_index=0, chord=body)
app.backend.on_chord_part_return(request, "SUCCESS", 0)
"""


def test_a_redelivery_fires_for_a_worker_that_died_firing(
    app, finish, bodies, start_program, monkeypatch
):
    monkeypatch.setattr(claims, "SECONDS", 1.0)
    app.backend.set_chord_size("g", 1)
    assert start_program(DIES_ON_PUBLISHING).wait(60) == -signal.SIGKILL
    finish(0)
    assert bodies == [[0]]


@pytest.mark.kubemq(only="fake", retention_seconds=60)
def test_a_chord_that_outlives_retention_fails(app, finish, kubemq_broker):
    finish(0)
    kubemq_broker.advance(40)
    app.backend.set_chord_size("g", 2)
    kubemq_broker.advance(40)
    finish(1)
    with pytest.raises(ChordError, match="no longer stored"):
        app.AsyncResult("g-body").get(timeout=10)


@pytest.mark.kubemq(only="fake", retention_seconds=60)
def test_a_chord_fails_at_its_first_report_after_the_retention(app, finish, kubemq_broker):
    app.backend.set_chord_size("g", 3)
    finish(0)
    kubemq_broker.advance(61)
    finish(1)
    with pytest.raises(ChordError, match="no longer stored"):
        app.AsyncResult("g-body").get(timeout=10)


@pytest.mark.kubemq(only="fake")
@pytest.mark.parametrize("silence", [80, 120])
def test_a_chord_lasts_for_as_long_as_members_report_within_its_expiry(
    app, make_app, report, bodies, kubemq_broker, silence
):
    worker = make_app(result_chord_expires=100)
    app.backend.set_chord_size("g", 3)
    for number, seconds in enumerate([80, silence, 80]):
        kubemq_broker.advance(seconds)
        report(worker, number, number)
    assert bodies == [[0, 1, 2]] * (silence < 100)
    assert ("result_chord_expires (100 s)" in str(app.AsyncResult("g-body").info)) == (not bodies)


@pytest.mark.kubemq(max_message_bytes=4 * 2**20, max_number_of_messages=100)
def test_a_header_can_hold_more_than_one_reply_can(app, finish, bodies):
    chance = random.Random(1)
    values = [chance.randbytes(size).hex() for size in [300_000] * 8 + [12_000] * 20 + [1] * 120]
    app.backend.set_chord_size("g", len(values))
    for number, value in enumerate(values):
        finish(number, result=value)
    assert bodies == [values]


@pytest.mark.kubemq(max_message_bytes=2**21)
def test_a_member_that_is_too_large_for_the_server_fails_the_body(app, finish):
    app.backend.set_chord_size("g", 1)
    finish(0, result="x" * 2**21)
    with pytest.raises(ChordError, match=str(2**21)):
        app.AsyncResult("g-body").get(timeout=10)


def test_a_chord_takes_no_channel_and_few_reads(
    make_app, relay, calls, report, bodies, own_channels, monkeypatch
):
    monkeypatch.setattr(shard, "_STALE_TOKEN", 60)  # A slow machine is not a dead reader.
    app = make_app(url=relay.url)
    app.backend.apply_chord(("h", [app.AsyncResult("m")] * 200), None)
    for number in range(200):
        if number == 199:
            app.backend.set_chord_size("h", 200)
        report(app, number, number, "h")
    assert bodies == [list(range(200))]
    assert calls.count("peek") < 200
    assert own_channels() == []


@pytest.mark.usefixtures("eager_packing")
@pytest.mark.parametrize("seed", range(3))
def test_chords_fire_once_in_any_order_of_reports(make_app, report, bodies, together, seed):
    chance, workers = random.Random(seed), [make_app() for _ in range(3)]
    sizes = {f"g{number}-": chance.randint(1, 12) for number in range(6)}
    for group, size in sizes.items():
        workers[0].backend.apply_chord((group, []), None)
        workers[0].backend.set_chord_size(group, size)
    reports = [(group, number) for group, size in sizes.items() for number in range(size)]
    reports += chance.sample(reports, len(reports) // 4)
    chance.shuffle(reports)
    together(
        lambda w: [report(workers[w], n, [group, n], group) for group, n in reports[w::3]], range(3)
    )
    assert sorted(bodies) == [[[group, n] for n in range(size)] for group, size in sizes.items()]


@pytest.mark.parametrize("carried_out", [False, True])
def test_a_chord_fires_once_whichever_call_of_its_last_member_fails(
    app, make_app, relay, report, bodies, carried_out
):
    worker = make_app({"retry_policy": {"interval_start": 0}}, url=relay.url)
    for fatal in range(1, 100):
        group, calls = f"g{fatal}-", []
        app.backend.apply_chord((group, []), None)
        app.backend.set_chord_size(group, 2)
        report(app, 0, "a", group)
        relay.fail_call(fatal, calls, carried_out=carried_out, only_once=True)
        report(worker, 1, "b", group)
        assert bodies == [["a", "b"]] * fatal, calls
        if len(calls) < fatal:
            break
    assert fatal > 8
