"""What many results, and many readers, cost a real KubeMQ server. `result_run` runs these."""

import hashlib
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

from celery import Celery, states

from kubemq_celery_backend._format.entries import Entry, Kind
from kubemq_celery_backend._format.packs import SHARDS, place_of
from kubemq_celery_backend._store.log import PACK_ENTRIES
from pytest_kubemq import KubeMQProcess

from . import procfs

READERS = 15
POLLERS, POLLS_A_SECOND, POLL_SECONDS = 50, 10, 30

#: Prints the milliseconds from a new app's first call to the value, connecting included, and then
#: the bytes that the process's connections have received.
READER = """
import os, socket, struct, sys, time, celery
result = celery.Celery(backend=sys.argv[1]).AsyncResult(sys.argv[2])
started = time.perf_counter()
value = result.result
print((time.perf_counter() - started) * 1000)
assert str(value) == sys.argv[3], value
received = 0
for number in map(int, os.listdir("/proc/self/fd")):
    try:
        info = socket.socket(fileno=os.dup(number)).getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136)
        received += struct.unpack_from("Q", info, 128)[0]
    except OSError:
        pass
print(received)
"""


def task_id(number):
    return str(uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest(), version=4))


def value_of(number, size):
    return random.Random(number).randbytes(size // 2).hex() if size else number


def usage(server):
    """Return the server's open files, its resident memory and its store's size, both in MB."""
    process = Path("/proc") / str(server._process.pid)
    disk = sum(path.stat().st_size for path in server.store.rglob("*") if path.is_file())
    return len(os.listdir(process / "fd")), procfs.memory(process.name), disk / 2**20


def heap(server):
    """Return the bytes in use at the last garbage collection, which are half of the next target."""
    url = f"http://127.0.0.1:{server._environment['API_PORT']}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return float(re.search(rb"\ngo_memstats_next_gc_bytes (\S+)", reply.read())[1]) / 2


def write(backend, numbers, size=0):
    for number in numbers:
        backend.mark_as_done(task_id(number), value_of(number, size))


def fill(backend, numbers):
    """Send the messages that workers would, but in batches, and pack as often as they would."""
    log = backend._process.values.log

    def message(number):
        meta = backend._get_result_meta(number, states.SUCCESS, None, None)
        body = backend.encode({**meta, "task_id": task_id(number)}).encode()
        entry = Entry(backend._settings.task_key(task_id(number)), Kind.FINAL, body, 86400.0)
        return entry.to_message(log._shard(place_of(entry.key).shard).inbox.name)

    for start in range(0, len(numbers), SHARDS * PACK_ENTRIES):
        for shard in range(SHARDS):
            log._shard(shard).pack()
        messages = list(map(message, numbers[start : start + SHARDS * PACK_ENTRIES]))
        for first in range(0, len(messages), 256):
            log.client.send_repeatable(*messages[first : first + 256])


def first_reads(url, count, size=0):
    """Return the milliseconds and the bytes that each of several new processes needs."""
    chosen = random.sample(range(count), READERS)
    commands = (
        [sys.executable, "-c", READER, url, task_id(n), str(value_of(n, size))] for n in chosen
    )
    return zip(*(map(float, subprocess.check_output(e).split()) for e in commands), strict=True)


def store(server, count):
    backend = Celery(backend=server.url).backend
    write(backend, range(min(count, 5000)))
    fill(backend, range(5000, count))
    print(f"| {count:,} results | Open files | Memory, MB | Disk, MB | First read, ms (most) |")
    print("|---|---|---|---|---|")
    for label in ("Just stored", "After a SIGKILL"):
        (files, memory, disk), (times, _) = usage(server), first_reads(server.url, count)
        reads = f"{statistics.median(times):.0f} ({max(times):.0f})"
        print(f"| {label} | {files} | {memory:.0f} | {disk:.0f} | {reads} |", flush=True)
        if label == "Just stored":
            server.restart(kill=True)
    reader = Celery(backend=server.url).backend
    sample = random.sample(range(count), min(count, 20_000))
    assert mget(reader, sample) == sample
    print(f"\n{len(sample):,} results, chosen at random, were all read back.")


def mget(backend, numbers):
    bodies = backend.mget([backend.get_key_for_task(task_id(each)) for each in numbers])
    return [backend.decode_result(each)["result"] for each in bodies]


def bulk(server, _):
    """Between two reads, other results are stored, as while a scheduler watches its tasks."""
    writer, reader, times = (
        Celery(backend=server.url).backend,
        Celery(backend=server.url).backend,
        [],
    )
    write(writer, range(20_000))
    for start in range(20_000, 25_500, 500):
        write(writer, range(start, start + 500))
        sample, started = random.sample(range(start + 500), 500), time.perf_counter()
        assert mget(reader, sample) == sample
        times.append((time.perf_counter() - started) * 1000)
    print(
        f"500 states among 25,000 by mget: {times[0]:.0f} ms at first, and then a median of "
        f"{statistics.median(times[1:]):.0f} ms and at most {max(times[1:]):.0f} ms."
    )


def downloads(server, _):
    for size, count in [(1000, 25_000), (50_000, 1000)]:
        write(Celery(backend=server.url).backend, range(count), size)
        _, sizes = first_reads(server.url, count, size)
        print(
            f"A new process that reads one of {count:,} results of {size // 1000} kB receives a "
            f"median of {statistics.median(sizes) / 1000:.0f} kB, and at most "
            f"{max(sizes) / 1000:.0f} kB. The server has {usage(server)[0]} files open.",
            flush=True,
        )
        server.restart(keep_data=False)


def poll(url, start, report):
    result, times = Celery(backend=url).AsyncResult(str(uuid.uuid4())), []
    result.ready()
    start.wait()
    began = time.monotonic() + random.random() / POLLS_A_SECOND
    for number in range(POLLS_A_SECOND * POLL_SECONDS):
        time.sleep(max(0, began + number / POLLS_A_SECOND - time.monotonic()))
        asked = time.monotonic()
        assert not result.ready()
        times.append(time.monotonic() - asked)
    report.put((time.monotonic() - began, times))


def polling(server, _):
    write(Celery(backend=server.url).backend, range(3000))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    start, report = context.Barrier(POLLERS + 1), context.Queue()
    for _ in range(POLLERS):
        context.Process(target=poll, args=[server.url, start, report], daemon=True).start()
    start.wait(300)
    before = usage(server)[2] * 2**20, heap(server)
    took, times = zip(*(report.get(timeout=600) for _ in range(POLLERS)), strict=True)
    times = [each * 1000 for some in times for each in some]
    disk, used = usage(server)[2] * 2**20 - before[0], heap(server) - before[1]
    print(
        f"{POLLERS} processes made {len(times):,} polls, due within {POLL_SECONDS} s, in "
        f"{max(took):.1f} s. A poll took {statistics.mean(times):.1f} ms on average, and left "
        f"{disk / len(times):.0f} bytes on disk and {used / len(times):.0f} in the server's heap."
    )


MEASURES = {"mget": bulk, "downloads": downloads, "polling": polling, "store": store}


def run(name, results):
    with KubeMQProcess(os.environ["KUBEMQ_SERVER_BIN"]) as server:
        MEASURES[name](server, results)
