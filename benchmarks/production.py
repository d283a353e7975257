"""Renewal, listing, scrapes and idle upkeep at size, on a real server.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.production
"""

import json
import re
import statistics
import threading
import time
import urllib.request

from tests.support.deployment import wait_until

from . import procfs
from .reliability import main


def send_many(deployment, count, **options):
    with deployment.app.producer_or_acquire() as producer:
        for start in range(0, count, 500):
            with producer.batch():
                for key in range(start, min(start + 500, count)):
                    deployment.send("work", key, producer=producer, **options)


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


def listing(deployment, server, tasks=100_000):
    send_many(deployment, tasks, countdown=86400)
    for command in (["kubemq", "--help"], ["kubemq", "scheduled", "list"]):
        took = []
        for _ in range(5):
            started = time.monotonic()
            assert deployment.run(*command)[0] == 0
            took.append(time.monotonic() - started)
        print(f"`{' '.join(command)}` beside {tasks:,} tasks: {statistics.median(took):.2f} s")
    started, memory = time.monotonic(), []
    running = deployment.celery("kubemq", "scheduled", "list", "--limit", "0", "--json")
    wait_until(lambda: running.log)
    while running.alive:
        memory.append(procfs.memory(running.popen.pid))
        time.sleep(0.5)
    listed = len({row["id"] for row in json.loads(running.log)})
    print(
        f"Listing all shows {listed:,} in {time.monotonic() - started:.0f} s, "
        f"with {memory[len(memory) // 10]:.0f} MB after a tenth and {max(memory):.0f} MB at most"
    )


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
    main(__doc__, renewed_by_a_worker, renewed_by_upkeep, listing, scrapes, idle)
