"""What the per-task layout costs a real KubeMQ server, and what calls take in each layout.

    KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.result_cost

It runs the server itself and reads /proc, so it needs Linux. It stops short of the server's limit
of open files.
"""

import argparse
import os
import resource
import statistics
import time
import uuid
from pathlib import Path

from celery import Celery, signals, states
from celery.app.task import Context

from pytest_kubemq import KubeMQProcess

from . import procfs

FILES_PER_RESULT = 3
SPARE_FILES = 100
#: The server drops its internal connections to a channel after one to two idle minutes, and
#: then takes a while to hand the memory back.
SETTLE_SECONDS = 240


def new_id():
    return str(uuid.uuid4())


def usage(server):
    """Return the server's open files, its resident memory and its store's size, both in MB."""
    process = Path("/proc") / str(server._process.pid)
    disk = sum(path.stat().st_blocks for path in (process / "cwd" / "store").rglob("*")) * 512
    return len(os.listdir(process / "fd")), procfs.memory(process.name), disk / 2**20


def show(label, server):
    files, memory, disk = usage(server)
    print(f"| {label} | {files} | {memory:.0f} | {disk:.0f} |", flush=True)


def storage(server, app, counts, settle):
    file_limit, _ = resource.prlimit(server._process.pid, resource.RLIMIT_NOFILE)
    print(f"\nThe server may open {file_limit} files.\n")
    print("| Results | Open files | Memory, MB | Disk, MB |\n|---|---|---|---|")
    show("0", server)
    stored, files = 0, usage(server)[0]
    for count in sorted(counts):
        while stored < count:
            if files + SPARE_FILES > file_limit:
                show(f"{stored}, near the file limit", server)
                return
            app.backend.mark_as_done(new_id(), stored)
            stored, files = stored + 1, files + FILES_PER_RESULT
        show(f"{count}, just stored", server)
        if settle:
            time.sleep(settle)
            show(f"{count}, {settle:g} s later", server)


def timed(label, call, arguments):
    times = []
    for argument in arguments:
        started = time.perf_counter()
        call(argument)
        times.append((time.perf_counter() - started) * 1000)
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    print(f"| {label} | {statistics.median(times):.1f} | {p99:.1f} |", flush=True)


def calls(app):
    backend = app.backend

    def read(task_id):
        return backend.get_task_meta(task_id, cache=False)

    done, unknown, busy = [new_id() for _ in range(200)], [new_id() for _ in range(200)], new_id()
    print("| Call | Median, ms | 99th percentile, ms |\n|---|---|---|")
    timed("Store a task's first state", lambda task_id: backend.mark_as_done(task_id, 1), done)
    timed("Read a state", read, done)
    timed("Read an unknown task", read, unknown)
    timed("Replace a state", lambda step: backend.store_result(busy, step, "PROGRESS"), range(1000))
    timed("Read after 1,000 updates", read, [busy] * 200)
    timed("Forget", backend.forget, done)


def chords(app, sizes):
    """Time the bookkeeping alone: no task runs, and the body goes to a broker in memory."""
    fired = []
    signals.before_task_publish.connect(lambda body, **_: fired.append(body[0][0]), weak=False)
    print("\n| Chord members | Total, ms | Each, ms |\n|---|---|---|")
    for size in sizes:
        group_id, body = new_id(), app.signature("body")
        started = time.perf_counter()
        app.backend.apply_chord((group_id, []), body)
        app.backend.set_chord_size(group_id, size)
        for index in range(size):
            request = Context(id=new_id(), group=group_id, group_index=index, chord=body)
            app.backend.on_chord_part_return(request, states.SUCCESS, index)
        total = (time.perf_counter() - started) * 1000
        assert fired.pop() == list(range(size))
        print(f"| {size} | {total:.0f} | {total / size:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["calls", "storage"], type=str.lower)
    parser.add_argument("--results", type=int, nargs="+", default=[1000, 10_000], metavar="N")
    parser.add_argument("--settle", type=float, default=SETTLE_SECONDS, metavar="SECONDS")
    options = parser.parse_args()
    if not (binary := os.environ.get("KUBEMQ_SERVER_BIN")):
        parser.error("set KUBEMQ_SERVER_BIN to the path of a KubeMQ server")
    for layout in ("per-task", "shared") if options.only != "storage" else ():
        print(f"\nThe {layout} layout:\n")
        with KubeMQProcess(binary) as server:
            app = Celery(broker="memory://localhost", backend=server.url)
            app.conf.result_backend_transport_options = {"result_layout": layout}
            calls(app)
            chords(app, [10, 100, 1000])
    if options.only != "calls":
        with KubeMQProcess(binary) as server:
            storage(server, Celery(backend=server.url), options.results, options.settle)


if __name__ == "__main__":
    main()
