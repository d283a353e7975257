import datetime
import random
import uuid

import pytest
from celery import chain, chord, group
from kombu.exceptions import EncodeError, OperationalError

from kubemq_celery_backend import UniqueTask
from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.timings import timings
from tests.support.deployment import sized, wait_until

from .tasks import start


@pytest.fixture
def no_results(deployment):
    """A key is then freed by the end of its task alone, and not by its state in the backend."""
    deployment.configure(result_backend=None, broker_url=f"{deployment.url}/{uuid.uuid4().hex}")
    return deployment


def is_held(task, key, result):
    """If it is not, this sends a task that stays scheduled."""
    return task.apply_async([key], countdown=3600).id == result.id


def wait_until_freed(deployment, task, key, result):
    deployment.wait_for(lambda: not is_held(task, key, result))


def test_equal_calls_share_a_task_however_the_arguments_are_passed(deployment):
    task = deployment.app.tasks["unique_any"]
    first = task.delay(1)
    assert {task.delay(a=1).id, task.delay(1, 2).id, task.s(b=2, a=1).delay().id} == {first.id}
    others = [task.delay("1"), task.delay(1, 3), task.delay(1, 2, 3), task.delay(1, c=None)]
    others += [task.delay(datetime.date(2020, 1, 1)), task.delay("2020-01-01")]
    others.append(deployment.app.tasks["unique_brief"].delay(1))
    assert len({each.id for each in [first, *others]}) == deployment.size() == 8


def test_the_order_of_keys_makes_no_difference(deployment):
    task, rng = deployment.app.tasks["unique_any"], random.Random(1)
    items = [("a", 1), (2, [3]), ("c", None), ("d", 0.5)]
    calls = ([dict(rng.sample(items, 4)), dict(rng.sample(items, 4))] for _ in range(10))
    assert len({task.delay({"x": each}).id for each in calls}) == 1


def test_unique_on_picks_the_arguments(deployment):
    @deployment.app.task(base=UniqueTask, unique_on=["user", "day"], shared=False)
    def report(user, verbose=False, **filters):
        pass

    first = report.delay(1, day=2)
    assert report.delay(verbose=True, day=2, user=1, other=3).id == first.id
    assert report.delay(1, day=3).id != first.id


@pytest.mark.parametrize(
    ("options", "argument", "error", "text"),
    [
        ({"unique_on": ["usr"]}, 1, ConfigurationError, r"unique_on names \['usr'\]"),
        ({"unique_for": 0}, 1, ConfigurationError, "unique_for of .* above 0"),
        ({}, object(), TypeError, "cannot compare its arguments"),
    ],
)
def test_what_cannot_be_used_is_named(deployment, options, argument, error, text):
    @deployment.app.task(base=UniqueTask, shared=False, **options)
    def task(user):
        pass

    with pytest.raises(error, match=text):
        task.delay(argument)


def test_unique_for_bounds_the_time(deployment):
    task = deployment.app.tasks["unique_brief"]
    first = task.delay("key")
    wait_until(lambda: task.delay("key").id != first.id)
    deployment.wait_for_size(2)


def test_a_publish_that_fails_leaves_the_key_free(deployment, dead_address):
    task = deployment.app.tasks["unique"]
    with pytest.raises(EncodeError):
        task.delay("key", gate=object())
    cut_off = deployment.new_app(broker_url=f"kubemq://{dead_address}")
    cut_off.conf.broker_transport_options = {"max_retries": 0}
    with pytest.raises(OperationalError):
        cut_off.tasks["unique"].apply_async(["key"], retry=False)
    task.delay("key")
    deployment.wait_for_size(1)


def test_an_eager_task_needs_no_server(deployment, dead_address):
    app = deployment.new_app(task_always_eager=True, result_backend=f"kubemq://{dead_address}")
    assert [app.tasks["unique_any"].delay(5).get() for _ in range(2)] == [5, 5]


def test_whoever_has_the_result_can_send_again_and_no_canvas_hangs(deployment):
    deployment.worker()
    app, gate = deployment.app, deployment.folder / "gate"
    task, listed = app.tasks["unique"], app.tasks["listed"]
    assert len({task.delay("key").get(60) for _ in range(20)}) == 20

    running, same = task.delay("key", str(gate)), task.si("key")
    assert len(set(group(same.clone(), same.clone()).delay().get(60))) == 2
    assert len(set(chord([same.clone(), same.clone()], listed.s()).delay().get(60))) == 2
    assert chain(same.clone(), same.clone(), listed.s()).delay().get(60) != running.id
    assert chord([listed.s(1)], same.clone()).delay().get(60) != running.id
    assert task.delay("key").id == running.id
    gate.touch()
    assert running.get(60) == running.id

    member = group(task.s("other").set(countdown=3600)).delay().results[0]
    assert task.delay("other").id == member.id


def test_the_key_is_held_until_the_task_ends_in_any_way(no_results):
    deployment = no_results
    deployment.worker(concurrency=4)
    cases = [("unique", each) for each in ("return", "fail", "ignore", "retry")]
    cases += [("unique_late", each) for each in ("reject", "requeue", "die")]
    for number, (name, then) in enumerate([*cases, ("unique_own_call", "return")]):
        task, gate = deployment.app.tasks[name], deployment.folder / f"gate{number}"
        result = task.delay(number, str(gate), then)
        deployment.wait_for(lambda key=number: key in deployment.ran("start"))
        assert is_held(task, number, result), then
        gate.touch()
        if then in ("retry", "requeue"):
            deployment.wait_for(lambda key=number: deployment.ran("start").count(key) == 2)
            assert is_held(task, number, result), then
            gate.touch(), gate.with_suffix(".again").touch()
        wait_until_freed(deployment, task, number, result)


def test_revoking_terminating_and_expiry_free_the_key(no_results):
    deployment = no_results
    task = deployment.app.tasks["unique_late"]
    expired = task.apply_async(["expired"], expires=0.01)
    dropped = task.apply_async(["dead letter"], expiration=0.01)
    deployment.worker()
    running = task.delay("running", "never")
    deployment.wait_for_count(1, "start")
    running.revoke(terminate=True)
    for key, result in {"expired": expired, "dead letter": dropped, "running": running}.items():
        wait_until_freed(deployment, task, key, result)
    assert deployment.ran("start") == ["running"]


def test_a_task_that_is_revoked_while_it_waits_frees_its_key(no_results):
    deployment = no_results
    deployment.worker(pool="solo")
    task = deployment.app.tasks["unique"]
    result = task.apply_async(["key"], countdown=3600)
    assert is_held(task, "key", result)
    result.revoke()
    wait_until_freed(deployment, task, "key", result)


@pytest.mark.parametrize(
    ("command", "countdown"),
    [("kubemq waiting delete -f", None), ("kubemq scheduled cancel -f", 3600), ("purge -f", None)],
)
def test_a_command_that_removes_the_task_frees_its_key(no_results, command, countdown):
    task = no_results.app.tasks["unique"]
    result = task.apply_async(["key"], countdown=countdown)
    assert is_held(task, "key", result)
    status, output = no_results.run(*command.split(), imports=[])
    assert status == 0, output
    assert not is_held(task, "key", result)


def test_a_dead_worker_leaves_the_key_only_to_a_task_that_comes_again(no_results):
    deployment, timings.lock = no_results, 0.5
    worker = deployment.worker(pool="threads")
    timings.lock = 4
    early, late = (deployment.app.tasks[name] for name in ("unique", "unique_late"))
    lost, kept = early.delay("key", "never"), late.delay("key", "never")
    deployment.wait_for_count(2, "start")
    assert is_held(early, "key", lost)
    worker.kill()
    wait_until_freed(deployment, early, "key", lost)
    assert is_held(late, "key", kept)


@sized("calls", 20, 100)
def test_concurrent_calls_from_four_processes_run_the_task_once(deployment, calls):
    timings.shorten(1)
    go, end = deployment.folder / "go", deployment.folder / "end"
    call = f"delay_together(app, {calls // 4}, {str(go)!r}, {str(end)!r})"
    callers = [start(deployment, call) for _ in range(4)]
    deployment.worker(pool="threads")
    deployment.wait_for_count(4, "ready")
    go.touch()
    deployment.wait_for_count(calls, "delayed")
    end.touch()
    assert [each.wait() for each in callers] == [0] * 4, deployment.logs()
    (task_id,) = set(deployment.ran("delayed"))
    assert deployment.ran("got") == [task_id] * calls
    assert deployment.ran("start") == ["same"]
    deployment.wait_for_size(0)
