"""How soon faults are dealt with, and whether a long run stays level, on a real server.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.reliability
"""

import argparse
import contextlib
import os
import signal
import socket
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from kombu.exceptions import OperationalError

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from pytest_kubemq import KubeMQProcess
from tests.support.deployment import Deployment
from tests.support.proxy import Proxy

from . import procfs


def recovery(deployment, server):
    deployment.configure(task_acks_late=True)
    for whom, kill in (("its whole group", os.killpg), ("its parent alone", os.kill)):
        started = len(deployment.ran("start"))
        victim = deployment.worker()
        for key in range(8):
            deployment.send("work", key, 0, str(deployment.folder / whom))
        deployment.wait_for(lambda: deployment.size() == 0)
        survivor = deployment.worker(concurrency=8)
        killed = time.time()
        kill(victim.popen.pid, signal.SIGKILL)
        last = deployment.wait_for_count(started + 10, "start")[-1]
        print(
            f"A worker's 8 tasks start again, after SIGKILL of {whom}: {last['at'] - killed:.1f} s"
        )
        victim.kill()
        (deployment.folder / whom).touch()
        survivor.stop()


def countdown(deployment, server):
    deployment.worker()
    for key in range(5000):
        deployment.send("work", key, countdown=3600)
    late = []
    for number in range(1, 6):
        due = time.time() + 3
        deployment.send("work", "short", countdown=3)
        late.append(deployment.wait_for_count(number, "start")[-1]["at"] - due)
    print(f"3 s countdowns behind 5,000 long ones are late by {min(late):.2f} to {max(late):.2f} s")


def many_queues(deployment, server, count=300):
    deployment.configure(task_acks_late=True)
    queues = [f"q{number}" for number in range(count)]
    serving = ("-Q", ",".join(queues), "-l", "warning")
    gate = deployment.folder / "gate"
    for queue in queues:
        deployment.send("work", queue, 0, str(gate), queue=queue)
    victim = deployment.worker(*serving, worker_prefetch_multiplier=count)
    inspect = deployment.app.control.inspect(limit=1, timeout=30)
    deployment.wait_for(lambda: len(inspect.reserved()[victim.name]) == count - 2)
    others = [deployment.worker(), deployment.worker(*serving)]
    victim.kill()
    gate.touch()
    killed, back, waits = time.time(), 0, []
    while len(set(queues).intersection(deployment.ran())) < count:
        sent = time.time()
        deployment.send("work", sent)
        deployment.wait_for(lambda key=sent: key in deployment.ran())
        waits.append(time.time() - sent)
        if not back and sum(each.log.count("Returned") for each in others) == count:
            back = time.time()
        time.sleep(0.2)
    last = max(entry["at"] for entry in deployment.entries() if entry["key"] in queues)
    print(f"The tasks of {count} queues are back on them after {back - killed:.1f} s")
    print(f"They have run again after {last - killed:.1f} s")
    print(f"Another queue's tasks waited at most {max(waits):.2f} s meanwhile")

    before = len(deployment.ran())
    for queue in queues:
        deployment.send("work", time.time() + 15, countdown=15, queue=queue)
    late = max(e["at"] - e["key"] for e in deployment.wait_for_count(before + count)[before:])
    print(f"A 15 s countdown on each of {count} queues is late by at most {late:.2f} s")


def crowd(deployment, server, tasks=50_000):
    deployment.worker("-l", "warning")
    eta = datetime.now(timezone.utc) + timedelta(seconds=120)
    with deployment.app.producer_or_acquire() as producer, producer.batch():
        for key in range(tasks):
            deployment.send("work", key, eta=eta, queue="crowd", producer=producer)
    sent = 0
    while deployment.size("crowd") < tasks:
        for seconds in (3, 14):
            deployment.send("work", time.time() + seconds, countdown=seconds)
        sent += 2
        time.sleep(1)
    late = max(entry["at"] - entry["key"] for entry in deployment.wait_for_count(sent))
    print(
        f"Beside {tasks:,} tasks with one ETA, {sent} countdowns are late by at most {late:.2f} s"
    )


def history(deployment, server, entries=100_000):
    client = Client(Settings.read(server.url, {}))
    probe = Message("kombu.registry", b"", metadata="kubemq-celery-probe")
    for _ in range(entries):
        client.publish(probe, store=True)
    for when in ("no checkpoint yet", "a checkpoint"):
        deployment.send("work", when)
        started = time.time()
        worker = deployment.worker(wait=False)
        deployment.wait_for(lambda key=when: key in deployment.ran())
        took = deployment.entries()[-1]["at"] - started
        print(f"With {entries:,} registry entries and {when}, a first task takes {took:.1f} s")
        worker.stop()


def silence(deployment, server):
    with Proxy(server.address) as proxy:
        deployment.send("work", "reserved", 0, str(deployment.folder / "gate"))
        worker = deployment.worker(broker_url=proxy.url, task_acks_late=True)
        deployment.wait_for_count(1, "start")
        proxy.silence(keep_open=True)
        started = time.monotonic()
        deployment.wait_for(lambda: "Connection to broker lost" in worker.log)
        print(f"A worker notices a silent link in {time.monotonic() - started:.1f} s")
        deployment.wait_for_count(2, "start")
        print(f"Its reserved task starts again after {time.monotonic() - started:.1f} s")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        deployment.configure(broker_url=f"kubemq://127.0.0.1:{mute.getsockname()[1]}")
        started = time.monotonic()
        with contextlib.suppress(OperationalError):
            deployment.send("add", 1, 2)
        print(f"A publish to a mute address raises in {time.monotonic() - started:.1f} s")


def vanished(deployment, server):
    with Proxy(server.address) as proxy:
        deployment.send("work", "reserved", 0, str(deployment.folder / "gate"))
        worker = deployment.worker(broker_url=proxy.url, task_acks_late=True)
        deployment.wait_for_count(1, "start")
        deployment.worker()
        proxy.vanish()
        worker.kill()
        started = time.time()
        again = deployment.wait_for_count(2, "start", timeout=3600)[-1]
        print(f"A vanished machine's task starts again after {again['at'] - started:.0f} s")


def soak(deployment, server, step=10_000):
    worker = deployment.worker("-l", "warning").popen.pid
    print("| Tasks | Worker, MB | Threads | Server, MB | Channels |\n|---|---|---|---|---|")
    for done in range(step, 100_001, step):
        for key in range(step):
            deployment.send("work", key)
        deployment.wait_for(lambda: deployment.size() == 0, 300)
        deployment.wait_for_count(done)
        row = [done, procfs.memory(worker), procfs.threads(worker)]
        row += [procfs.memory(server._process.pid), len(server.channels())]
        print("|", " | ".join(f"{value:,.0f}" for value in row), "|", flush=True)


def main(about, *functions):
    """Run measures, each on a new server, which has the settings in its `server` attribute."""
    measures = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(measures), type=str.lower)
    parser.add_argument("--profile", choices=["community", "current"], default="community")
    options = parser.parse_args()
    if not (binary := os.environ.get("KUBEMQ_SERVER_BIN")):
        parser.error("set KUBEMQ_SERVER_BIN to the path of a KubeMQ server")
    for name in options.only or measures:
        settings = getattr(measures[name], "server", {})
        with (
            tempfile.TemporaryDirectory() as folder,
            KubeMQProcess(binary, profile=options.profile, **settings) as server,
            contextlib.closing(Deployment(server.url, "", Path(folder))) as deployment,
        ):
            measures[name](deployment, server)


if __name__ == "__main__":
    main(__doc__, recovery, countdown, many_queues, crowd, history, silence, vanished, soak)
