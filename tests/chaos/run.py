"""One seeded, bounded chaos run, all on loopback, with no ``repair``."""

import contextlib
import math
import random
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass

from kombu.exceptions import OperationalError

from kubemq_celery_common.timings import timings
from tests.support.deployment import Deployment
from tests.support.proxy import Proxy

KILL_BROKER = "kill broker"

#: Each kind of fault, and how many workers it can make repeat what they had in hand.
FAULTS = {
    "kill worker": lambda workers: 1,
    "stop worker": lambda workers: 0,
    "suspend worker": lambda workers: 0,
    "block worker": lambda workers: 0,
    "silence link": lambda workers: 1,
    "drop connections": lambda workers: workers,
    "restart broker": lambda workers: workers,
    KILL_BROKER: lambda workers: workers,
}
_CONCURRENCY, _PREFETCH = 2, 8

#: One task in this many has a countdown, some of them too long for the server's own delay.
_DELAYED = 20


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
    # A dead take can keep a message for two of its periods.
    patience = 45 + 2 * timings.dead_take
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(Proxy(broker.address)) for _ in range(workers)]
        deployment = stack.enter_context(
            contextlib.closing(Deployment(broker.url, "chaos-", folder))
        )
        deployment.configure(task_acks_late=True)

        def start(number, wait=True):
            return deployment.worker("-l", "warning", broker_url=links[number].url, wait=wait)

        fleet = [each.wait_ready() for each in [start(n, wait=False) for n in range(workers)]]
        confirmed = []
        for number, fault in enumerate(plan):
            keys = range(tasks * number // faults, tasks * (number + 1) // faults)
            producer = threading.Thread(
                target=_publish, args=(deployment, keys, seconds, confirmed)
            )
            # Strike while tasks are being both published and run.
            done = len(deployment.entries())
            producer.start()
            _wait_for_progress(deployment, done + rng.randint(1, max(len(keys) // 4, 1)), 45)
            victim, span = rng.randrange(workers), rng.uniform(0.2, 2) * timings.silence
            if fault == "drop connections":
                for link in links:
                    link.drop()
            elif fault == "silence link":
                links[victim].silence(keep_open=True)
            elif fault in ("restart broker", KILL_BROKER):
                broker.restart(kill=fault == KILL_BROKER)
            elif fault == "suspend worker":
                fleet[victim].signal(signal.SIGSTOP)
                time.sleep(span)
                fleet[victim].signal(signal.SIGCONT)
            elif fault == "block worker":
                control = deployment.app.control
                with contextlib.suppress(OperationalError):
                    control.broadcast("block", {"seconds": span}, [fleet[victim].name])
            else:
                fleet[victim].kill() if fault == "kill worker" else fleet[victim].stop()
                # With its link still silent, it would be a machine that has vanished.
                links[victim].drop()
                fleet[victim] = start(victim)
            producer.join()
        while missing := set(confirmed) - set(ran := deployment.ran()):
            if not _wait_for_progress(deployment, len(ran) + 1, patience):
                break
        # Whatever is left in a journal or on the queue is a repeat to be counted, or stranded.
        deadline = time.monotonic() + patience
        while (stranded := sum(deployment.counts()[1:4])) and time.monotonic() < deadline:
            time.sleep(0.5)
        assert all(each.alive for each in fleet), deployment.logs()
        for worker in fleet:
            worker.stop()
        started = deployment.ran("start")
        # What was running, what had ended within one note, and the page that was on its way.
        in_hand = _CONCURRENCY * (1 + math.ceil(0.05 / seconds)) + _PREFETCH
        return Outcome(
            Counter(plan),
            len(confirmed),
            sorted(missing),
            repeated=len(started) - len(set(started)),
            allowed=sum(FAULTS[fault](workers) for fault in plan) * in_hand,
            stranded=stranded,
        )


def _publish(deployment, keys, seconds, confirmed):
    policy = {"max_retries": 50, "interval_start": 0.1, "interval_max": 0.5}
    for key in keys:
        longest = int(timings.native_delay * 4 / 3)
        countdown = None if key % _DELAYED else key // _DELAYED % longest + 1
        with contextlib.suppress(OperationalError):
            deployment.send("work", key, seconds, countdown=countdown, retry_policy=policy)
            confirmed.append(key)


def _wait_for_progress(deployment, wanted, patience):
    deadline = time.monotonic() + patience
    while len(deployment.entries()) < wanted:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
