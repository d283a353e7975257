"""Tasks with results, on each layout and on Redis, interleaved and repeated. Linux only.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.result_speed

The target `released` is the last release, from the clone's history. It has only one layout.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support import released

from . import servers

TARGETS = ["shared", "per-task", "released", "redis"]
MEASURES = ["drain", "long-drain", "round-trip", "chord", "large-chord", "aget"]
#: The large measures would leave the per-task layout's server without files.
SKIPPED = {
    "long-drain": {"per-task", "released"},
    "large-chord": {"per-task", "released"},
    "aget": {"released", "redis"},
}


def run_here(name):
    """Run a measure in this process, whose environment has set up the app."""
    from celery import chord

    from . import measures, procfs, rig
    from .app import count, stored

    def run_chord(size):
        with rig.workers():
            started = time.perf_counter()
            assert chord([stored.s() for _ in range(size)], count.s()).delay().get(600) == size
            return {f"Chord of {size:,}, s": time.perf_counter() - started}

    def round_trips():
        with rig.workers():
            trips = [measures.timed(lambda: stored.delay().get(60)) for _ in range(320)][20:]
        return {
            "delay().get(), median, ms": statistics.median(trips),
            "delay().get(), p99, ms": measures.p99(trips),
        }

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

    return {
        "drain": lambda: measures.drain("Draining 2,000 with results", 2000, task=stored),
        "long-drain": lambda: measures.drain("Draining 12,000 with results", 12_000, task=stored),
        "round-trip": round_trips,
        "chord": lambda: run_chord(1000),
        "large-chord": lambda: run_chord(10_000),
        "aget": lambda: asyncio.run(await_many()),
    }[name]()


def run_apart(name, target):
    """Run a measure in a new process, on a new server."""
    start = servers.redis if target == "redis" else servers.kubemq
    with start() as url, tempfile.TemporaryDirectory() as folder:
        config = {"broker_url": url, "result_backend": url}
        if target in ("shared", "per-task"):
            config["result_backend_transport_options"] = {"result_layout": target}
        env = {**os.environ, "BENCH_CONFIG": json.dumps(config), "BENCH_FOLDER": folder}
        if target == "released":
            env["PYTHONPATH"] = os.pathsep.join(map(str, released.unpack(Path(folder))))
        command = [sys.executable, "-m", __spec__.name, "--here", name]
        return json.loads(subprocess.check_output(command, env=env))


def cell(values):
    if not values:
        return "–"
    return f"{statistics.median(values):,.4g} ({min(values):,.4g}–{max(values):,.4g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    many = {"nargs": "+", "type": lambda text: text.strip().lower()}
    parser.add_argument("--only", choices=MEASURES, default=MEASURES, **many)
    parser.add_argument("--on", choices=TARGETS, default=TARGETS, **many)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--here", choices=MEASURES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(run_here(options.here)))
        return
    if missing := servers.missing(
        {"redis" if each == "redis" else "kubemq" for each in options.on}
    ):
        sys.exit("\n".join(missing))
    print(f"| Median (range) | {' | '.join(options.on)} |\n|---|{'---|' * len(options.on)}")
    for name in options.only:
        figures = {}
        for _ in range(options.rounds):
            for target in (each for each in options.on if each not in SKIPPED.get(name, ())):
                for label, value in run_apart(name, target).items():
                    figures.setdefault(label, {}).setdefault(target, []).append(value)
        for label, values in figures.items():
            cells = " | ".join(cell(values.get(target)) for target in options.on)
            print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
