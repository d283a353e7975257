"""A task's own channel, as a client other than Celery sees it."""

import json

import pytest
from celery import states

from kubemq_celery_backend._store import copies

PER_TASK = pytest.mark.parametrize("layout", ["per-task"])


@pytest.fixture
def peek(client, kubemq_prefix):
    def peek(task_id, count=1):
        return [json.loads(each.body) for each in client.peek(kubemq_prefix + task_id, count)]

    return peek


@pytest.mark.parametrize(
    ("layout", "copied"),
    [("auto", ["bad", "good"]), ("per-task", ["bad", "busy", "good"]), ("shared", [])],
)
def test_the_layout_says_which_states_have_a_channel(
    make_app, writer, own_channels, kubemq_prefix, peek, copied
):
    expected = {"bad": states.FAILURE, "busy": states.STARTED, "good": states.SUCCESS}
    for task_id in expected:
        writer.mark_as_started(task_id)
    writer.mark_as_failure("bad", KeyError())
    writer.mark_as_done("good", 10)
    assert own_channels() == [kubemq_prefix + each for each in copied]
    assert [peek(each)[0]["status"] for each in copied * 2] == [expected[e] for e in copied * 2]
    for layout in ("auto", "per-task", "shared"):
        reader = make_app({"result_layout": layout}).backend
        assert {each: reader.get_state(each) for each in expected} == expected


def test_all_processes_share_one_budget(
    app, make_app, own_channels, together, monkeypatch, store, stored
):
    monkeypatch.setattr(copies, "BUDGET", 10)
    shares = [[f"{name}{number}" for number in range(8)] for name in "abcd"]
    together(lambda ids: store(make_app().backend, ids), shares)
    assert len(own_channels()) == 10
    assert [stored(app, ids) for ids in shares] == shares


@pytest.mark.kubemq(only="fake")
def test_the_budget_is_new_each_day(
    writer, own_channels, kubemq_broker, kubemq_prefix, monkeypatch, store
):
    monkeypatch.setattr(copies, "BUDGET", 1)
    store(writer, ["a", "b"])
    kubemq_broker.advance(86_400)
    store(writer, ["c", "d"])
    assert {f"{kubemq_prefix}c"} == set(own_channels()) - {f"{kubemq_prefix}a"}


@PER_TASK
def test_per_task_has_no_budget(writer, own_channels, monkeypatch, store):
    monkeypatch.setattr(copies, "BUDGET", 1)
    store(writer, "abc")
    assert len(own_channels()) == 3


@PER_TASK
def test_progress_leaves_only_the_latest_state(writer, peek):
    for step in range(20):
        writer.store_result("t", step, "PROGRESS")
    assert [meta["result"] for meta in peek("t", 2)] == [19]


@pytest.mark.parametrize("layout", ["auto", "per-task"])
def test_a_copy_follows_the_same_rules_as_the_state(make_app, writer, peek, client, kubemq_prefix):
    writer.mark_as_failure("t", KeyError())
    writer.mark_as_done("t", 1)
    writer.mark_as_failure("t", KeyError())
    writer.mark_as_done("t", 2)
    assert peek("t")[0]["result"] == 1
    make_app({"result_layout": "shared"}).AsyncResult("t").forget()
    writer.mark_as_done("t", 3)
    assert peek("t")[0]["result"] == 3


@PER_TASK
def test_writers_that_race_leave_a_state(writer, peek, together):
    together(lambda name: [writer.store_result("t", [name, n], "BUSY") for n in range(5)], "abc")
    writer.mark_as_done("t", 1)
    assert peek("t")[0]["result"] == 1


@pytest.mark.kubemq(only="fake")
def test_a_copy_goes_when_its_result_is_forgotten_or_expires(
    app, make_app, writer, kubemq_broker, kubemq_prefix
):
    writer.mark_as_done("forgotten", 1)
    make_app(result_expires=60).backend.mark_as_done("brief", 1)
    app.AsyncResult("forgotten").forget()
    assert kubemq_broker.waiting(f"{kubemq_prefix}forgotten") == []
    assert len(kubemq_broker.waiting(f"{kubemq_prefix}brief")) == 1
    kubemq_broker.advance(61)
    assert kubemq_broker.waiting(f"{kubemq_prefix}brief") == []


@pytest.mark.kubemq(only="fake")
def test_a_copy_that_is_refused_does_not_fail_the_task(
    app, writer, kubemq_broker, kubemq_prefix, caplog
):
    kubemq_broker.refuse_sends(channel=f"{kubemq_prefix}t")
    writer.mark_as_done("t", 1)
    assert app.AsyncResult("t").result == 1
    assert "stored, but not copied" in caplog.text
