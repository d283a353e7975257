"""What a million results in the shared layout cost a real KubeMQ server, and their readers.

    KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.result_scale

The store is filled with the messages that workers would send, but in batches, and is packed by
the backend's own code. It runs the server itself and reads /proc, so it needs Linux.
"""

import argparse
import contextlib
import fcntl
import hashlib
import os
import random
import re
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid
from dataclasses import replace

from celery import Celery, states

from kubemq_celery_backend import _shards
from kubemq_celery_backend._cache import Cache
from kubemq_celery_backend._entries import Entry, Kind
from kubemq_celery_backend._packs import SHARDS
from pytest_kubemq import KubeMQProcess

from .result_cost import new_id, usage

#: What an inbox holds on average when a writer finds it due.
ROUND = SHARDS * (_shards._PACK_AT + _shards._CHECK_ONE_IN)
READERS = 15
WARM_UP, POLLS = 500, 5000

#: Prints the milliseconds from a new app's first call to the value, connecting included.
READER = """
import sys, time, celery
result = celery.Celery(backend=sys.argv[1]).AsyncResult(sys.argv[2])
started = time.perf_counter()
value = result.result
print((time.perf_counter() - started) * 1000)
assert str(value) == sys.argv[3], value
"""


def task_id(number):
    return str(uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest(), version=4))


def value_of(number, size):
    return random.Random(number).randbytes(size // 2).hex() if size else number


def fill(backend, numbers, size):
    shards, client = backend._store.shards, backend._store.client

    def message(number):
        meta = backend._get_result_meta(value_of(number, size), states.SUCCESS, None, None)
        body = backend.encode({**meta, "task_id": task_id(number)}).encode()
        key = backend._settings.task_channel(task_id(number))
        entry = replace(Entry(Kind.FINAL, body, backend._lifetime), key=key)
        return entry.to_message(shards._inbox_of(key))

    for start in range(0, len(numbers), ROUND):
        client.send_batch(map(message, numbers[start : start + ROUND]))
        for shard in range(SHARDS):
            shards._pack(shard)


def first_read(url, task, value):
    return float(subprocess.check_output([sys.executable, "-c", READER, url, task, str(value)]))


def report(label, server, count, size):
    files, memory, disk = usage(server)
    chosen = random.sample(range(count), READERS)
    known = [first_read(server.url, task_id(each), value_of(each, size)) for each in chosen]
    unknown = [first_read(server.url, new_id(), None) for _ in range(5)]
    reads = " | ".join(f"{statistics.median(each):.0f}" for each in (known, unknown))
    print(f"| {label} | {files} | {memory:.0f} | {disk:.0f} | {reads} |", flush=True)


def verify(backend, count, size):
    """Read a sample back, and fail if any of it is missing."""
    numbers = {task_id(each): each for each in random.sample(range(count), min(count, 20_000))}
    found = {task: meta["result"] for task, meta in backend.get_many(numbers, max_iterations=1)}
    assert found == {task: value_of(number, size) for task, number in numbers.items()}
    print(f"\n{len(found):,} results, chosen at random, were all read back.")


def heap(server):
    """Return the bytes in use at the server's last garbage collection, which it keeps at half
    of the next one's target."""
    url = f"http://127.0.0.1:{server._environment['API_PORT']}/metrics"
    with urllib.request.urlopen(url) as reply:
        return float(re.search(rb"\ngo_memstats_next_gc_bytes (\S+)", reply.read())[1]) / 2


def polling(server, layout):
    """Print what polls leave on the server. Each peeks again, as if others had written since."""
    options = {"result_layout": layout}
    backend = Celery(backend=server.url, result_backend_transport_options=options).backend
    backend._store.surveyor._views = Cache(0)
    backend.mark_as_started(running := new_id())
    backend.get_state(running)  # The first read opens a connection inside the server.
    files = usage(server)[0]
    assert {backend.get_state(new_id()) for _ in range(300)} == {states.PENDING}
    print(f"\n{layout}: 300 unknown IDs left {usage(server)[0] - files:+} files.")
    for what, task, state in [
        ("unknown IDs", new_id, states.PENDING),
        ("a running task", lambda: running, states.STARTED),
    ]:
        times = []
        for number in range(-WARM_UP, POLLS):
            if number == 0:
                before = (*usage(server), heap(server))
            started = time.perf_counter()
            assert backend.get_state(task()) == state
            times.append((time.perf_counter() - started) * 1000)
        after = (*usage(server), heap(server))
        files, memory, disk, used = (new - old for old, new in zip(before, after, strict=True))
        print(
            f"{POLLS:,} polls of {what} took {statistics.median(times):.1f} ms each, and left "
            f"{files:+} files. For each: {memory * 2**20 / POLLS:+.0f} bytes resident, "
            f"{used / POLLS:+.0f} of heap, {disk * 2**20 / POLLS:+.0f} on disk.",
            flush=True,
        )


@contextlib.contextmanager
def quiet(path):
    with open(path or os.devnull, "a") as lock:
        if path:
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=int, nargs="+", default=[20_000, 1_000_000], metavar="N")
    parser.add_argument("--size", type=int, default=0, help="random characters in each result")
    parser.add_argument("--lock", metavar="FILE", help="hold this file's lock while timing")
    options = parser.parse_args()
    if not (binary := os.environ.get("KUBEMQ_SERVER_BIN")):
        parser.error("set KUBEMQ_SERVER_BIN to the path of a KubeMQ server")
    print("| Results | Open files | Memory, MB | Disk, MB | First read, ms | Unknown ID, ms |")
    print("|---|---|---|---|---|---|")
    with KubeMQProcess(binary) as server:
        layout = {"result_layout": "shared"}
        backend = Celery(backend=server.url, result_backend_transport_options=layout).backend
        stored = 0
        for count in sorted(options.results):
            fill(backend, range(stored, count), options.size)
            stored = count
            with quiet(options.lock):
                report(f"{count:,}", server, count, options.size)
        with quiet(options.lock):
            for kill, signal in ((False, "SIGTERM"), (True, "SIGKILL")):
                started = time.perf_counter()
                server.restart(kill=kill)
                label = f"After {signal}: up in {time.perf_counter() - started:.1f} s"
                report(label, server, stored, options.size)
        verify(backend, stored, options.size)
        polling(server, "shared")
    with KubeMQProcess(binary) as server:
        polling(server, "per-task")


if __name__ == "__main__":
    main()
