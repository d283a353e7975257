"""Renewal, listing, scrapes and idle upkeep at size, on a real server.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.production
"""

import json
import math
import re
import statistics
import threading
import time
import urllib.request

from kubemq_celery._commands.connecting import connect
from kubemq_celery._model.envelope import dead_letter
from kubemq_celery._model.records import queue_record
from kubemq_celery._store.readers import visit

from . import procfs
from .reliability import main


def send_many(deployment, count, task="work", **options):
    with deployment.app.producer_or_acquire() as producer:
        for start in range(0, count, 500):
            with producer.batch():
                for key in range(start, min(start + 500, count)):
                    deployment.app.send_task(task, [key], producer=producer, **options)


def renewed_by_a_worker(deployment, server):
    _renewal(deployment, "a worker of another queue", deployment.worker)


def renewed_by_upkeep(deployment, server):
    _renewal(deployment, "only upkeep", lambda: deployment.celery("kubemq", "upkeep"))


renewed_by_a_worker.server = renewed_by_upkeep.server = {
    "retention_seconds": 60,
    "max_inactive_seconds": 60,
}


def _renewal(deployment, name, start, tasks=1000):
    deployment.configure(broker_transport_options={"server_retention": 60})
    start()
    for key in range(tasks):
        deployment.send("work", key, queue="unserved")
    time.sleep(300)
    worker = deployment.worker("-Q", "unserved", pool="solo")
    deployment.wait_for(lambda: deployment.size("unserved") == 0)
    worker.stop()
    keys = deployment.ran()
    order = "in order" if keys == sorted(keys) else "NOT in order"
    print(f"With {name}, {len(set(keys))} of {tasks} tasks run after 5 minutes, {order}")
    print(f"Repeats: {len(keys) - len(set(keys))}")


def timed(deployment, *command):
    started = time.monotonic()
    status, output = deployment.run("kubemq", *command)
    assert status == 0, output
    return time.monotonic() - started


def bury(deployment, queue):
    """Make dead letters of all that a queue has, as if each had failed."""
    server, dead = connect(deployment.app), "kombu.dead-letters"
    server.registry.put(queue_record(dead))
    details = {"error": "KeyError('sku')", "traceback": "Traceback (most recent call last):"}
    with visit(server) as visitor, visitor.channel(queue, queue) as reader:
        for page in reader.pages():
            server.send(dead_letter(e, dead, queue, "failed", math.inf, **details) for e in page)


def listing(deployment, server, tasks=100_000):
    for _ in range(10):
        send_many(deployment, tasks // 100, task="add", queue="failing")
        send_many(deployment, tasks // 10 - tasks // 100, queue="failing")
    bury(deployment, "failing")
    send_many(deployment, tasks, countdown=86400)
    send_many(deployment, tasks)
    print(f"Starting the command takes {min(timed(deployment, '--help') for _ in '123'):.2f} s")
    for shelf in ("waiting", "scheduled", "dead-letters"):
        took = statistics.median(timed(deployment, shelf, "list") for _ in range(3))
        started, memory = time.monotonic(), []
        running = deployment.celery("kubemq", shelf, "list", "--limit", "0", "--json")
        while running.alive:
            memory.append(procfs.memory(running.popen.pid))
            time.sleep(0.5)
        took_all, listed = (
            time.monotonic() - started,
            {row["id"] for row in json.loads(running.log)},
        )
        print(
            f"{shelf} list: the first page in {took:.2f} s; all {len(listed):,} in {took_all:.0f} s"
            f", with {memory[len(memory) // 5]:.0f} MB after a fifth and {max(memory):.0f} at most"
        )
    _, listed = deployment.run(
        "kubemq", "dead-letters", "list", "--task", "add", "--limit", "0", "--json"
    )
    deployment.configure(result_backend=deployment.url)
    for row in json.loads(listed):
        deployment.app.backend.mark_as_failure(row["id"], KeyError("sku"))
    took = timed(deployment, "dead-letters", "requeue", "--task", "add")
    print(
        f"{deployment.size('failing'):,} of the dead letters are requeued by name in {took:.1f} s"
    )


def errors(deployment, server, tasks=1502):
    """The errors are in the result backend, as those of rejected tasks are."""
    deployment.configure(result_backend=deployment.url)
    for _ in range(tasks):
        deployment.app.send_task("removed")
    worker = deployment.worker("-l", "critical")
    deployment.wait_for(lambda: deployment.size("kombu.dead-letters") == tasks, 120)
    worker.stop()
    took = timed(deployment, "dead-letters", "list", "--limit", "0")
    shown = deployment.processes[-1].log.count("never registered")
    print(f"{shown:,} dead letters are listed with their errors in {took:.1f} s")
    took = timed(deployment, "dead-letters", "requeue")
    print(f"They are requeued, and their failures forgotten, in {took:.1f} s")


def disk(deployment, server, tasks=20_000):
    def used():
        time.sleep(2)
        size = sum(each.stat().st_size for each in server.store.rglob("*") if each.is_file())
        return size, procfs.memory(server._process.pid)

    deployment.worker("-l", "warning")
    done = 0
    for name, count, options in [
        ("an empty task", tasks, {}),
        ("a task of 100 kB", 500, {"headers": {"padding": "x" * 10**5}}),
    ]:
        before = used()
        send_many(deployment, count, **options)
        deployment.wait_for_count(done := done + count)
        size, memory = used()
        each = (size - before[0]) / count / 1000
        print(f"{name}: {each:.1f} kB of disk each; memory {before[1]:.0f} to {memory:.0f} MB")


def scrapes(deployment, server, queues=300, tasks=6000):
    for number in range(queues):
        deployment.send("work", number, queue=f"q{number}")
    process = deployment.celery("kubemq", "metrics", "--port", "0")
    port = deployment.wait_for(lambda: re.search(r"port (\d+)", process.log))[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        started = time.monotonic()
        with direct.open(f"http://127.0.0.1:{port}/metrics") as reply:
            assert reply.read().count(b'tasks_waiting{queue="q') == queues
        return time.monotonic() - started

    deployment.run("kubemq", "queues")
    before, took = server.channels(), [scrape() for _ in range(6)]
    made = len(server.channels()) - len(before)
    print(
        f"A scrape of {queues} queues with a backlog takes {took[0]:.2f} s at first, and then "
        f"{statistics.median(took[1:]):.2f} s. Channels made: {made}"
    )

    def keep_scraping(done):
        while not done.wait(2):
            scrape()

    rates = {False: [], True: []}
    for scraping in (False, True, True, False, False, True):
        ran, done = len(deployment.ran()), threading.Event()
        send_many(deployment, tasks)
        if scraping:
            threading.Thread(target=keep_scraping, args=[done]).start()
        worker = deployment.worker("-l", "warning")
        ends = [entry["at"] for entry in deployment.wait_for_count(ran + tasks)[ran:]]
        done.set()
        worker.stop()
        rates[scraping].append(tasks / (max(ends) - min(ends)))
    for scraping, each in rates.items():
        how = "a scrape every 2 s" if scraping else "no scrapes"
        print(f"With {how}, a worker drains {', '.join(f'{rate:,.0f}' for rate in each)} a second")


def idle(deployment, server, seconds=30):
    deployment.send("work", "keeps the ladders watched", countdown=86400)
    deployment.send("work", "keeps renewal busy", queue="unserved")
    fleet = [deployment.celery("kubemq", "upkeep")]
    # Celery's own gossip grows with the fleet on any broker.
    quiet = ("--without-gossip", "--without-heartbeat")
    for size in (0, 1, 4, 12):
        fleet += deployment.workers(size + 1 - len(fleet), *quiet, pool="solo")
        time.sleep(10)
        pids = [server._process.pid, *(each.popen.pid for each in fleet)]
        before = list(map(procfs.cpu_seconds, pids))
        time.sleep(seconds)
        used = [
            (procfs.cpu_seconds(p) - b) / seconds * 100 for p, b in zip(pids, before, strict=True)
        ]
        each = f"each worker {statistics.mean(used[2:]):.2f}%" if size else "no worker"
        print(f"{size} idle worker(s): {each}, upkeep {used[1]:.2f}%, the server {used[0]:.1f}%")


if __name__ == "__main__":
    main(__doc__, renewed_by_a_worker, renewed_by_upkeep, listing, errors, disk, scrapes, idle)
