"""Tasks with results, on KubeMQ and on Redis. `result_run` runs each measure on a new server."""

import asyncio
import json
import os
import statistics
import sys
import threading
import time
import uuid

from celery import chord

from . import measures, procfs, rig
from .app import app, count, stored

#: The first results of a day also get channels of their own, so they are timed apart.
FIRST = 200


def round_trips():
    with rig.workers():
        trips = [measures.timed(lambda: stored.delay().get(60)) for _ in range(FIRST + 3000)]
    return {
        "delay().get(), median, ms": statistics.median(trips),
        "delay().get(), p99, ms": measures.p99(trips),
        f"delay().get(), median of a day's first {FIRST}, ms": statistics.median(trips[:FIRST]),
    }


def run_chord(size):
    with rig.workers():
        for _ in range(FIRST):
            stored.delay().get(60)
        started = time.perf_counter()
        assert chord([stored.s() for _ in range(size)], count.s()).delay().get(600) == size
        return {f"Chord of {size:,}, s": time.perf_counter() - started}


def revoke():
    """Time how long a worker takes no task for, while it marks the IDs as revoked."""
    ids = [str(uuid.uuid4()) for _ in range(1500)]
    with rig.workers():
        stored.delay().get(60)
        started = time.perf_counter()
        assert app.control.revoke(ids, reply=True, limit=1, timeout=120)
        stored.delay().get(120)
        seconds = time.perf_counter() - started
    assert app.AsyncResult(ids[-1]).state == "REVOKED"
    return {"revoke() of 1,500 IDs, s": seconds}


async def await_many():
    from kubemq_celery_backend import aget

    results = [count.delay([0] * number) for number in range(300)]
    waits = asyncio.gather(*(aget(result, 120) for result in results))
    python = system = 0

    async def watch(seconds):
        nonlocal python, system
        ends = time.monotonic() + seconds
        while time.monotonic() < ends and not waits.done():
            await asyncio.sleep(0.01)
            python = max(python, threading.active_count())
            system = max(system, procfs.threads(os.getpid()))

    await watch(3)
    with rig.workers():
        await watch(120)
        assert await waits == list(range(300))
    return {"300 aget calls, Python threads": python, "300 aget calls, all threads": system}


MEASURES = {
    "drain": lambda: measures.drain("Draining 12,000 with results", 12_000, task=stored),
    "short-drain": lambda: measures.drain("Draining a day's first 2,000", 2000, task=stored),
    "round-trip": round_trips,
    "chord": lambda: run_chord(1000),
    "large-chord": lambda: run_chord(10_000),
    "revoke": revoke,
    "aget": lambda: asyncio.run(await_many()),
}

if __name__ == "__main__":
    print(json.dumps(MEASURES[sys.argv[1]]()))
