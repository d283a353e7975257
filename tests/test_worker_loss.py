"""Workers that are killed, stopped or merely slow."""

import os
import signal
import time
from collections import Counter

import pytest

from tests.support.deployment import after


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def fill(deployment, worker, gate):
    """Finish one task, then leave two running and four reserved."""
    deployment.send("work", "done")
    deployment.wait_for_count(1)
    for key in range(6):
        deployment.send("work", key, 0, str(gate))
    deployment.wait_for_count(3, "start")
    inspect = deployment.app.control.inspect([worker.name], timeout=30)
    deployment.wait_for(lambda: len(inspect.reserved()[worker.name]) == 4)


@pytest.mark.parametrize("whole_group", [True, False], ids=["group", "parent"])
def test_a_killed_worker_s_tasks_run_elsewhere(deployment, gate, whole_group):
    deployment.configure(task_acks_late=True)
    # With one task a child, the live children were forked after the connection was made.
    victim = deployment.worker("--max-tasks-per-child", "1")
    fill(deployment, victim, gate)
    survivor = deployment.worker(concurrency=6)
    (os.killpg if whole_group else os.kill)(victim.popen.pid, signal.SIGKILL)

    started = deployment.wait_for_count(9, "start")[3:]
    assert sorted(entry["key"] for entry in started) == list(range(6))
    assert all(entry["worker"] == survivor.name and entry["redelivered"] for entry in started)


def test_the_next_worker_runs_what_was_reserved_but_not_what_was_acked(deployment, gate):
    victim = deployment.worker()
    fill(deployment, victim, gate)
    deployment.wait_for(lambda: deployment.counts().held == 4)
    deployment.wait_for(after(0.2))  # Acks are gathered for a moment before they are noted.
    victim.kill()
    gate.touch()
    successor = deployment.worker()
    deployment.wait_for_count(5)
    assert successor.stop() == 0
    assert Counter(deployment.ran("start")) == Counter(["done", *range(6)])


def test_a_worker_killed_at_full_speed_repeats_no_more_than_it_had_in_hand(deployment):
    deployment.configure(task_acks_late=True)
    for key in range(1500):
        deployment.send("work", key)
    victim = deployment.worker()
    deployment.wait_for_count(500)
    victim.kill()
    successor = deployment.worker()
    deployment.wait_for(lambda: len(set(deployment.ran())) == 1500)
    assert successor.stop() == 0
    by_victim = [e["key"] for e in deployment.entries("start") if e["worker"] == victim.name]
    repeated = {key for key, runs in Counter(deployment.ran("start")).items() if runs > 1}
    # Its last few were running, or their acks were on the way.
    others = repeated - set(by_victim[-100:])
    # It may also have copied one page to its journal, and not yet taken that off the queue.
    assert max(others, default=0) - min(others, default=0) < 64


def test_a_suspended_worker_keeps_its_task(deployment, gate):
    deployment.configure(task_acks_late=True)
    owner = deployment.worker()
    deployment.send("work", "long", 0, str(gate))
    deployment.wait_for_count(1, "start")
    deployment.worker()
    os.killpg(owner.popen.pid, signal.SIGSTOP)
    deployment.send("work", "meanwhile", countdown=4)
    deployment.wait_for_count(1)
    os.killpg(owner.popen.pid, signal.SIGCONT)
    gate.touch()
    deployment.wait_for_count(2)
    assert deployment.ran("start") == ["long", "meanwhile"]
    assert "Connection to broker lost" not in owner.log


@pytest.mark.parametrize(
    "seconds",
    [
        pytest.param(5, marks=pytest.mark.kubemq(only="fake", transaction_timeout=1)),
        pytest.param(
            130, marks=[pytest.mark.slow, pytest.mark.kubemq(only="fake", transaction_timeout=60)]
        ),
        pytest.param(600, marks=[pytest.mark.slow, pytest.mark.timeout(700)]),
    ],
)
def test_a_long_task_runs_once(deployment, seconds):
    deployment.configure(task_acks_late=True)
    workers = deployment.workers(2)
    deployment.send("work", "long", seconds)
    deployment.wait_for_count(1, timeout=seconds + 60)
    assert deployment.ran("start") == ["long"]
    assert not any("broker lost" in each.log or "GOAWAY" in each.log for each in workers)


@pytest.mark.kubemq(only="fake", retention_seconds=5)
def test_a_task_held_past_the_retention_is_still_recovered(deployment, gate):
    deployment.configure(task_acks_late=True, broker_transport_options={"server_retention": 5})
    victim = deployment.worker()
    deployment.send("work", "long", 0, str(gate))
    (first,) = deployment.wait_for_count(1, "start")
    deployment.worker()
    deployment.wait_for(lambda: time.time() > first["at"] + 7)
    assert deployment.ran("start") == ["long"]
    victim.kill()
    assert deployment.wait_for_count(2, "start")[1]["redelivered"]


@pytest.mark.parametrize(
    ("late", "pool", "restarts"),
    [
        pytest.param(True, "prefork", 20, marks=pytest.mark.slow),
        (True, "prefork", 4),
        (False, "prefork", 2),
        (True, "threads", 2),
        (True, "solo", 2),
        (True, "gevent", 2),
    ],
)
def test_warm_restarts_lose_and_repeat_nothing(deployment, late, pool, restarts):
    deployment.configure(task_acks_late=late)
    total = 25 * restarts
    for key in range(total):
        deployment.send("work", key, 0.03)
    for _ in range(restarts):
        before = len(deployment.ran())
        worker = deployment.worker(pool=pool)
        deployment.wait_for_count(min(before + 5, total))
        assert worker.stop() == 0
        assert deployment.size() == total - len(deployment.ran())
    worker = deployment.worker(pool=pool)
    deployment.wait_for_count(total)
    assert worker.stop() == 0
    assert sorted(deployment.ran("start")) == list(range(total))
