"""What is measured. ``python -m benchmarks.measures NAME`` prints one run's figures as JSON.

A figure's label ends with its unit. Rates are per second; for all else, less is better.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone
from functools import partial

from celery import chord

from . import procfs, rig
from .app import app, count, empty, sleepy, slow, stored

WARM_UP = 20
QUEUE = app.conf.task_default_queue
TWELVE = [f"{QUEUE}-{number}" for number in range(12)]


def timed(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def waits(queues, tasks, gap):
    """Return the milliseconds from publish to start, for tasks sent `gap` seconds apart."""
    before = rig.started()
    for number in range(WARM_UP + tasks):
        empty.apply_async((time.monotonic(),), queue=queues[number % len(queues)])
        time.sleep(gap)
    entries = rig.ledger(before + WARM_UP + tasks)[-tasks:]
    return [(started - sent) * 1000 for sent, started in entries]


def longest_wait(queue):
    before = rig.started()
    for total in range(101, 506, 101):
        for _ in range(101):
            empty.apply_async((time.monotonic(),), queue=queue)
        entries = rig.ledger(before + total)[before:]
    return max(started - sent for sent, started in entries) * 1000


def fill(task, tasks, padding=None, **options):
    """Publish as fast as the transport allows."""
    with app.producer_or_acquire() as producer:
        batches = getattr(producer.connection.transport.implements, "batch_publish", False)
        with producer.batch() if batches else contextlib.nullcontext():
            for _ in range(tasks):
                task.apply_async((0, padding), producer=producer, **options)


def latency():
    with rig.workers():
        starts = waits([QUEUE], 300, 0.01)
        tail = longest_wait(QUEUE)
    return {
        "Publish to start, median, ms": statistics.median(starts),
        "Publish to start, p99, ms": p99(starts),
        "Longest wait in 5 bursts of 101, ms": tail,
    }


def spread():
    with rig.workers(3, TWELVE):
        starts = waits(TWELVE, 200, 0.02)
        tail = longest_wait(TWELVE[0])
    return {
        "Publish to start, 3 workers on 12 queues, median, ms": statistics.median(starts),
        "Publish to start, 3 workers on 12 queues, p99, ms": p99(starts),
        "Longest wait in 5 bursts of 101, 3 workers, ms": tail,
    }


def publish():
    singles = [timed(empty.delay) for _ in range(WARM_UP + 2000)][WARM_UP:]
    awaited = [timed(stored.delay) for _ in range(WARM_UP + 2000)][WARM_UP:]
    return {
        "One publish, median, ms": statistics.median(singles),
        "One publish of a task with a result, median, ms": statistics.median(awaited),
        "Publishing 4,000 at once, each, ms": timed(lambda: fill(empty, 4000)) / 4000,
        "The same with retry=False, each, ms": timed(lambda: fill(empty, 4000, retry=False)) / 4000,
    }


def drain(label, tasks=4000, backlog=0, task=empty, workers=1, padding=None):
    """Time the first `tasks` of a queue that was filled before the workers turned to it."""
    fill(task, backlog or tasks, padding)
    with rig.workers(workers, [f"{QUEUE}-idle"]) as pids:
        app.control.add_consumer(QUEUE)
        times = [started for _, started in rig.ledger(tasks)]
        figures = {f"{label}, /s": (tasks - 1) / (max(times) - min(times))}
        if backlog:
            figures[f"{label}, worker's memory, MB"] = procfs.memory(pids[0])
    app.control.purge()
    return figures


def fleet(label, tasks=3000):
    """Time 24 consumers, leaving out the first and last tenth, in which not all are at work."""
    fill(slow, tasks)
    solo = ("-P", "solo", "-c", "1", "--without-gossip", "--without-mingle", "--without-heartbeat")
    with rig.workers(24, [f"{QUEUE}-idle"], solo):
        app.control.add_consumer(QUEUE)
        times = sorted(started for _, started in rig.ledger(tasks))[tasks // 10 : -tasks // 10]
    return {f"24 consumers, 50 ms tasks, {label}, /s": (len(times) - 1) / (times[-1] - times[0])}


def one_eta(tasks=3000):
    with rig.workers():
        eta = datetime.now(timezone.utc) + timedelta(seconds=20)
        due = time.monotonic() + 20
        fill(empty, tasks, eta=eta)
        late = max(started for _, started in rig.ledger(tasks)) - due
    return {"The last of 3,000 tasks with one ETA is late by, s": late}


def burst(tasks=60):
    """Time short tasks from the first publish until the last has ended, five times over."""
    spans = []
    with rig.workers(3):
        for _ in range(6):
            time.sleep(1.5)
            before, sent = rig.started(), time.monotonic()
            fill(sleepy, tasks)
            spans.append(max(started for _, started in rig.ledger(before + tasks)) + 0.01 - sent)
    return {"60 tasks of 10 ms on 3 idle workers, ms": statistics.median(spans[1:]) * 1000}


def chords():
    if app.conf.result_backend == "rpc://":
        return {}  # It has no chords.
    figures = {}
    with rig.workers():
        for size in (100, 1000):
            started = time.perf_counter()
            assert chord([stored.s() for _ in range(size)], count.s()).delay().get(600) == size
            figures[f"Chord of {size:,}, s"] = time.perf_counter() - started
    return figures


def idle(seconds=30):
    with rig.workers(queues=TWELVE) as (pid,):
        time.sleep(2)
        before = procfs.cpu_seconds(pid)
        time.sleep(seconds)
        return {
            "Idle on 12 queues, CPU, %": (procfs.cpu_seconds(pid) - before) / seconds * 100,
            "Idle on 12 queues, memory, MB": procfs.memory(pid),
            "Idle on 12 queues, threads": procfs.threads(pid),
            "Idle on 12 queues, TCP connections": procfs.tcp_connections(pid),
        }


def imports():
    code = "from benchmarks.app import app; app.connection().transport; app.backend"
    runs = [timed(lambda: subprocess.run([sys.executable, "-c", code], check=True)) for _ in "123"]
    return {"Starting Python and importing it all, ms": min(runs)}


MEASURES = {
    "latency": latency,
    "publish": publish,
    "drain": partial(drain, "Draining 4,000"),
    "late-acks": partial(drain, "Draining with late acks"),
    "results": partial(drain, "Draining with results", 2000, task=stored),
    "workers-2": partial(drain, "Draining with 2 workers", workers=2),
    "workers-4": partial(drain, "Draining with 4 workers", workers=4),
    "workers-8": partial(drain, "Draining with 8 workers", workers=8),
    "burst": burst,
    "network-1": partial(fleet, "prefetch 1, 2 ms each way"),
    "network-4": partial(fleet, "prefetch 4, 5 ms each way"),
    "one-eta": one_eta,
    "slow-1": partial(drain, "Draining 10 ms tasks, 1 worker", 1000, task=sleepy),
    "slow-2": partial(drain, "Draining 10 ms tasks, 2 workers", 2000, task=sleepy, workers=2),
    "slow-4": partial(drain, "Draining 10 ms tasks, 4 workers", 3000, task=sleepy, workers=4),
    "backlog-10k": partial(drain, "Backlog of 10,000", backlog=10_000),
    "backlog-100k": partial(drain, "Backlog of 100,000", backlog=100_000),
    "1kb": partial(drain, "Draining bodies of 1 kB", 2000, padding="x" * 1000),
    "1mb": partial(drain, "Draining bodies of 1 MB", 100, padding="x" * 10**6),
    "spread": spread,
    "chords": chords,
    "idle": idle,
    "imports": imports,
}

if __name__ == "__main__":
    print(json.dumps(MEASURES[sys.argv[1]]()))
