"""Countdowns, ETAs and retries."""

import signal
import time
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.deployment import after, sized
from tests.support.interposer import FREEZE, Interposer

#: Less than the wait of the lowest numbered rung, so a task that misses a move is caught.
LATENESS = 3


def holds_nothing(deployment):
    inspect = deployment.app.control.inspect(limit=1, timeout=30)
    return list(inspect.scheduled().values()) == list(inspect.reserved().values()) == [[]]


def test_tasks_wait_in_the_broker_and_run_once_when_due(deployment):
    deployment.worker()
    now = time.time()
    due = {"countdown": now + 3, "eta": now + 4, "ladder": now + 6}
    deployment.send("work", "countdown", countdown=3)
    deployment.send("work", "eta", eta=datetime.fromtimestamp(due["eta"], timezone.utc))
    deployment.send("work", "ladder", countdown=6)
    assert holds_nothing(deployment)
    deployment.wait_for_count(3)
    started = deployment.entries("start")
    assert [entry["key"] for entry in started] == list(due)
    assert all(0 <= entry["at"] - due[entry["key"]] < LATENESS for entry in started)


def test_a_retry_waits_for_its_countdown(deployment):
    deployment.worker()
    deployment.send("retry", "again", 2)
    deployment.wait_for_count(1)
    first, second = deployment.entries("start")
    assert 0 <= second["at"] - first["at"] - 2 < LATENESS


def test_a_thousand_long_countdowns_do_not_hold_up_a_short_one(deployment):
    deployment.worker()
    for key in range(1100):  # The server holds back 1,024.
        deployment.send("work", key, countdown=3600)
    deployment.send("work", "short", countdown=3)
    due, (entry,) = time.time() + 3, deployment.wait_for_count(1)
    assert entry["key"] == "short" and entry["at"] - due < LATENESS
    assert holds_nothing(deployment)


@pytest.mark.kubemq(max_delay_seconds=2)
def test_an_eta_beyond_the_server_s_delay_cap_is_honoured(deployment):
    deployment.worker()
    due = time.time() + 6
    deployment.send("work", "far", countdown=6)
    assert 0 <= deployment.wait_for_count(1, "start")[0]["at"] - due < LATENESS


@pytest.mark.kubemq(only="fake", max_delay_seconds=2, retention_seconds=5)
def test_an_eta_beyond_the_server_s_retention_is_honoured(deployment):
    deployment.configure(broker_transport_options={"server_retention": 5})
    deployment.worker()
    eta = datetime.now(timezone.utc) + timedelta(seconds=11)
    for key in range(20):
        deployment.send("work", key, eta=eta)
    started = deployment.wait_for_count(20, "start")
    assert sorted(entry["key"] for entry in started) == list(range(20))
    assert all(0 <= entry["at"] - eta.timestamp() < LATENESS for entry in started)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.kubemq(max_delay_seconds=30, retention_seconds=60)
def test_an_eta_and_a_binding_outlast_a_minute_s_retention(deployment):
    deployment.configure(broker_transport_options={"server_retention": 60})
    deployment.worker()
    due = time.time() + 150
    deployment.send("work", "far", countdown=150)
    assert deployment.wait_for_count(1, "start", timeout=170)[0]["at"] >= due
    with deployment.new_app(broker_transport_options={}) as stranger:
        stranger.send_task(
            "work", ["bound"], exchange=deployment.queue, routing_key=deployment.queue
        )
    assert deployment.wait_for_count(2)[1]["key"] == "bound"


def crowd(deployment, count, seconds, **options):
    """Schedule tasks for one moment."""
    eta = datetime.now(timezone.utc) + timedelta(seconds=seconds)
    with deployment.app.producer_or_acquire() as producer:
        for key in range(count):
            deployment.send("work", key, eta=eta, producer=producer, **options)


def is_moving(broker):
    return any(name.endswith(".last") for name in broker.channels())


@pytest.mark.parametrize("successor_is_late", [False, True])
def test_a_worker_frozen_while_it_moves_delays_holds_up_and_repeats_none(
    deployment, own_broker, successor_is_late
):
    """It is frozen for good at the worst moment: after it has copied a page, before its take.

    A successor that is late sends that page straight to the queue, and its copy by another rung.
    """
    with Interposer(own_broker.address) as proxy:
        frozen = deployment.worker("-Q", deployment.name("other"), broker_url=proxy.url)
        proxy.arm(("Take delay", 1), FREEZE)
        due = time.time() + 7
        crowd(deployment, 300, 7)
        assert proxy.struck.wait(60)
        frozen.signal(signal.SIGSTOP)
        deployment.wait_for(lambda: time.time() > due or not successor_is_late)
        worker = deployment.worker()
        deployment.send("work", "later", countdown=5)
        deployment.wait_for(lambda: len(set(deployment.ran())) == 301)
        assert worker.stop() == 0
    assert sorted(deployment.ran("start"), key=str) == sorted([*range(300), "later"], key=str)


@sized("tasks", 900, 3000)
def test_warm_shutdowns_while_delays_move_repeat_nothing(deployment, own_broker, tasks):
    crowd(deployment, tasks, 10)
    movers = deployment.workers(3, "-Q", deployment.name("other"))
    deployment.wait_for(lambda: is_moving(own_broker) or deployment.size())
    assert [worker.stop() for worker in movers] == [0, 0, 0]
    worker = deployment.worker()
    deployment.wait_for_count(tasks)
    assert worker.stop() == 0
    deployment.wait_for_size(0)
    assert sorted(deployment.ran("start")) == list(range(tasks))


@pytest.mark.kubemq(only="fake")
@pytest.mark.parametrize("seconds", [4, 7])
def test_a_crowd_with_one_eta_leaves_the_native_delay_to_others(deployment, kubemq_broker, seconds):
    deployment.worker()
    crowd(deployment, 600, seconds)
    most = 0
    while len(deployment.ran()) < 600:
        most = max(most, len(kubemq_broker.delayed()))
        deployment.wait_for(after(0.5))
    assert most <= 256


def test_tending_a_ladder_makes_only_the_channels_that_it_uses(deployment, own_broker):
    queues = [deployment.name(f"q{number}") for number in range(30)]
    deployment.worker("-Q", ",".join(queues))
    for queue in queues:
        deployment.send("work", queue, countdown=5, queue=queue)
    deployment.wait_for_count(30)
    rungs = {name.rpartition(".")[2] for name in own_broker.channels() if "kombu.delay.t" in name}
    assert rungs - {"last"} == {"0"}


def test_a_mover_does_not_apply_its_own_settings_to_another_queue_s_task(deployment):
    options = {"dead_letter_queue": deployment.name("dead"), "message_expiration": 1}
    deployment.configure(broker_transport_options=options)
    due = time.time() + 5
    deployment.send("work", "expires", countdown=5)
    deployment.worker("-Q", deployment.name("other"), broker_transport_options={})
    deployment.wait_for(lambda: time.time() > due + 1.5 and deployment.size() == 1)
    deployment.worker()
    deployment.wait_for(lambda: deployment.size(deployment.name("dead")) == 1)
    assert deployment.ran("start") == []
