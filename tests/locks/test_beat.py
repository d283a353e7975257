import datetime
import itertools
import random
import signal
import time

import pytest
import time_machine

from kubemq_celery_backend import KubeMQScheduler
from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.timings import timings
from tests.support.deployment import after, wait_until

DJANGO = "django_celery_beat.schedulers:DatabaseScheduler"
DAY = 86400


def every(**seconds):
    return {k: {"task": "tick", "schedule": each, "args": [k]} for k, each in seconds.items()}


@pytest.fixture
def deployment(deployment):
    deployment.configure(imports=["tests.locks.ticks"])
    return deployment


def beat(deployment, **config):
    return deployment.celery("beat", "-S", "kubemq", "-l", "info", **config)


def ticks(deployment, key="often"):
    return [each for each in deployment.entries("sent") if each["key"] == key]


def next_tick(deployment, key="often"):
    count = len(ticks(deployment, key))
    return deployment.wait_for(lambda: ticks(deployment, key)[count:])[0]


def sender_of(tick, beats):
    return next(each for each in beats if each.popen.pid == tick["pid"])


def gaps(sent):
    return [later["at"] - earlier["at"] for earlier, later in itertools.pairwise(sent)]


def run_until(scheduler, condition):
    wait_until(lambda: scheduler.tick() is None or condition())


@pytest.mark.parametrize(
    ("period", "kills", "seconds", "lease"),
    [(0.5, 2, 0, 2), pytest.param(2, 10, 300, 10, marks=pytest.mark.slow)],
    ids=["quick", "full"],
)
def test_one_of_three_beats_sends_while_senders_are_killed(
    deployment, period, kills, seconds, lease
):
    timings.lock, rng = lease, random.Random(1)
    deployment.configure(beat_schedule=every(often=period))
    beats, killed = [beat(deployment) for _ in range(3)], {}
    next_tick(deployment)
    over = after(seconds)
    for _ in range(kills):
        share = after(seconds / kills * 0.95)
        next_tick(deployment), wait_until(share)
        sender = sender_of(next_tick(deployment), beats)
        wait_until(after(rng.uniform(0, period)))
        sender.kill()
        killed[sender.popen.pid] = time.time()
        beats.append(beat(deployment))
    next_tick(deployment), wait_until(over), next_tick(deployment)

    sent = ticks(deployment)
    senders = [pid for pid, _ in itertools.groupby(each["pid"] for each in sent)]
    assert senders[:-1] == list(killed)
    assert min(gaps(sent)) > period * 0.75
    if seconds:
        assert max(gaps(sent)) <= 15
    assert deployment.size() >= len(sent)
    print(f"{len(sent)} ticks in {sum(gaps(sent)):.0f} s from {len(senders)} senders;", end=" ")
    print(f"gaps from {min(gaps(sent)):.2f} to {max(gaps(sent)):.2f} s")


def test_a_suspended_sender_stands_by_when_it_wakes(deployment):
    timings.lock = 2
    deployment.configure(beat_schedule=every(often=0.5))
    beats = [beat(deployment) for _ in range(2)]
    first = sender_of(next_tick(deployment), beats)
    wait_until(after(0.2))
    first.signal(signal.SIGSTOP)
    second = sender_of(next_tick(deployment), beats)
    first.signal(signal.SIGCONT)
    deployment.wait_for(lambda: "lost the lock" in first.log)
    assert sender_of(next_tick(deployment), beats) is second
    assert second.stop() == 0
    assert sender_of(next_tick(deployment), beats) is first
    assert len(list(itertools.groupby(each["pid"] for each in ticks(deployment)))) == 3


def test_a_beat_outlasts_a_restart_of_the_server(deployment, own_broker):
    deployment.configure(beat_schedule=every(often=0.5))
    process = beat(deployment)
    next_tick(deployment)
    own_broker.restart()
    next_tick(deployment), next_tick(deployment)
    assert process.alive


def test_a_successor_neither_skips_nor_repeats_a_daily_job(deployment):
    app = deployment.new_app(beat_schedule=every(daily=DAY))
    now = app.now

    def a_beat_that_runs_after(days):
        with time_machine.travel(now() + datetime.timedelta(days)):
            scheduler = KubeMQScheduler(app)
            run_until(scheduler, lambda: scheduler._sender)
            scheduler.tick(), scheduler.close()
        return deployment.size()

    assert [a_beat_that_runs_after(days) for days in (0, 0.9, 1.1, 1.2, 2.2)] == [0, 0, 1, 1, 2]


def test_last_run_times_outlive_the_servers_retention(deployment):
    options = {**deployment.config["result_backend_transport_options"], "server_retention": 0.4}
    app = deployment.new_app(
        beat_schedule=every(daily=DAY), result_backend_transport_options=options, result_expires=0.1
    )
    scheduler = KubeMQScheduler(app)
    runs = scheduler._last_runs

    def rewrites():
        return [e.body for e in runs._store.read(runs._key, 0) if e.kind.value == "value"]

    run_until(scheduler, lambda: len(rewrites()) >= 2)
    scheduler.close()
    assert len(set(rewrites())) == 1
    assert b"daily" in rewrites()[0]


def test_beats_with_different_names_each_send(deployment):
    apps = (deployment.new_app(beat_schedule=every(a=DAY), kubemq_beat_name=n) for n in "xyx")
    schedulers = [KubeMQScheduler(app) for app in apps]
    for each in schedulers:
        each.tick()
    assert [bool(each._sender) for each in schedulers] == [True, True, False]
    for each in schedulers:
        each.close()


@pytest.mark.parametrize("name", ["no.such:Scheduler", "json:loads"])
def test_a_scheduler_that_cannot_be_wrapped_is_named(deployment, name):
    with pytest.raises(ConfigurationError, match=name):
        KubeMQScheduler(deployment.new_app(kubemq_beat_scheduler=name), lazy=True)


def test_workers_with_an_embedded_beat_send_each_tick_once(deployment):
    deployment.configure(beat_schedule=every(often=0.3))
    workers = deployment.workers(2, "-B", "--scheduler", "kubemq", concurrency=1)
    deployment.wait_for_count(4)
    assert len({each["pid"] for each in ticks(deployment)}) == 1
    sender, other = sorted(workers, key=lambda each: "sends from now on" not in each.log)
    assert sender.stop() == 0
    next_tick(deployment)
    assert "sends from now on" in other.log


def test_it_wraps_django_celery_beat(deployment):
    pytest.importorskip("django_celery_beat")
    timings.lock = 2
    deployment.script("""
import tests.locks.django_site
from django.core.management import call_command
call_command("migrate", verbosity=0)
from django.utils.timezone import now
from django_celery_beat.models import *
second = IntervalSchedule.objects.create(every=1, period="seconds")
PeriodicTask.objects.create(name="often", task="tick", args='["often"]', interval=second)
due = ClockedSchedule.objects.create(clocked_time=now())
PeriodicTask.objects.create(name="once", task="tick", args='["once"]', clocked=due, one_off=True)
""")
    deployment.configure(
        imports=["tests.locks.django_site", "tests.locks.ticks"],
        beat_scheduler=DJANGO,
        beat_schedule=every(rare=6),
    )
    beats = [beat(deployment) for _ in range(2)]
    next_tick(deployment)
    first = next_tick(deployment)
    wait_until(after(0.5))
    sender_of(first, beats).kill()
    rare = deployment.wait_for(lambda: ticks(deployment, "rare"))[0]
    successor = next(each for each in ticks(deployment) if each["pid"] != first["pid"])
    # Django alone would count from when the successor stored the entry again.
    assert rare["at"] < successor["at"] + 5.5
    assert len(ticks(deployment, "once")) == 1
    assert min(gaps(ticks(deployment))) > 0.75
