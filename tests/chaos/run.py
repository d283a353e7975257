"""One seeded, bounded chaos run, all on loopback, beside ``celery kubemq repair --watch``."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass

from kombu.exceptions import OperationalError

from kubemq_celery._commands.connecting import connect
from kubemq_celery._store.counts import count
from tests.support.deployment import Deployment
from tests.support.proxy import Proxy

KILL_BROKER = "kill broker"

#: The most that one worker can have started and not yet had acked: a page, and its window.
_IN_HAND = 64 + 8
#: Each kind of fault, and how many workers it can make repeat what they had in hand.
FAULTS = {
    "kill worker": lambda workers: 1,
    "stop worker": lambda workers: 0,
    "suspend worker": lambda workers: 1,
    "drop connections": lambda workers: workers,
    "restart broker": lambda workers: workers,
    KILL_BROKER: lambda workers: workers,
}

#: The run ends when nothing has finished for this long, which is longer than any recovery or delay.
_QUIET = 45
#: One task in this many has a countdown, of up to this many seconds.
_DELAYED, _LONGEST_DELAY = 20, 16


@dataclass
class Outcome:
    faults: Counter
    #: Tasks whose publish returned. Those whose publish raised are owed nothing.
    confirmed: int
    lost: list
    repeated: int
    #: The most repeats that the faults can explain.
    allowed: int
    #: Still counted by the server at the end, and so behind a dead holder or in a journal.
    stranded: int


def run(broker, folder, *, tasks, faults, seed, workers=3, seconds=0.02, kinds=tuple(FAULTS)):
    rng = random.Random(seed)
    plan = [kinds[number % len(kinds)] for number in range(faults)]
    rng.shuffle(plan)
    with (
        Proxy(broker.address) as proxy,
        contextlib.closing(Deployment(proxy.url, "chaos-", folder)) as deployment,
    ):
        deployment.configure(task_acks_late=True)
        repair = ("kubemq", "repair", "--watch", "--store", str(broker.store))
        watcher = deployment.celery(*repair, broker_url=broker.url)
        fleet = deployment.workers(workers, "-l", "warning")
        confirmed = []
        for number, fault in enumerate(plan):
            keys = range(tasks * number // faults, tasks * (number + 1) // faults)
            producer = threading.Thread(
                target=_publish, args=(deployment, keys, seconds, confirmed)
            )
            # Strike while tasks are being both published and run.
            done = len(deployment.entries())
            producer.start()
            _wait_for_progress(deployment, done + rng.randint(1, max(len(keys) // 4, 1)))
            victim = rng.randrange(workers)
            if fault == "drop connections":
                proxy.drop()
            elif fault in ("restart broker", KILL_BROKER):
                broker.restart(kill=fault == KILL_BROKER)
            elif fault == "suspend worker":
                fleet[victim].signal(signal.SIGSTOP)
                time.sleep(rng.uniform(0.5, 6))
                fleet[victim].signal(signal.SIGCONT)
            else:
                fleet[victim].kill() if fault == "kill worker" else fleet[victim].stop()
                fleet[victim] = deployment.worker("-l", "warning")
            producer.join()
        while missing := set(confirmed) - set(ran := deployment.ran()):
            if not _wait_for_progress(deployment, len(ran) + 1):
                break
        # Whatever is left in a journal or on the queue is a repeat to be counted, or stranded.
        deadline = time.monotonic() + _QUIET
        while (stranded := _unfinished(deployment)) and time.monotonic() < deadline:
            time.sleep(0.5)
        assert all(each.alive for each in (*fleet, watcher)), deployment.logs()
        for worker in fleet:
            worker.stop()
        started = deployment.ran("start")
        return Outcome(
            Counter(plan),
            len(confirmed),
            sorted(missing),
            repeated=len(started) - len(set(started)),
            allowed=sum(FAULTS[fault](workers) for fault in plan) * _IN_HAND,
            stranded=stranded,
        )


def _publish(deployment, keys, seconds, confirmed):
    policy = {"max_retries": 50, "interval_start": 0.1, "interval_max": 0.5}
    for key in keys:
        countdown = None if key % _DELAYED else key // _DELAYED % _LONGEST_DELAY + 1
        with contextlib.suppress(OperationalError):
            deployment.send("work", key, seconds, countdown=countdown, retry_policy=policy)
            confirmed.append(key)


def _unfinished(deployment):
    (row,) = count(connect(deployment.app), [deployment.queue])
    return row.waiting + row.held + row.scheduled


def _wait_for_progress(deployment, wanted):
    deadline = time.monotonic() + _QUIET
    while len(deployment.entries()) < wanted:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
