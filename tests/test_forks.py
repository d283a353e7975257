"""Forked and green processes."""

import os
import re
import subprocess
import sys

import pytest
from celery.exceptions import TimeLimitExceeded

from tests.support.deployment import sized

GRPC_NOISE = re.compile(r"^[IWEF]\d{4} |fork_posix|Traceback|WorkerLostError", re.MULTILINE)

WEB_SERVER = """
import os, sys
from celery import Celery
import kubemq_celery

url, queue, forks = sys.argv[1:]
app = Celery(broker=url, backend=url)
app.conf.task_default_queue = queue
assert app.send_task("add", [0, 0]).get(timeout=30) == 0
for n in range(int(forks)):
    if not (pid := os.fork()):
        os._exit(app.send_task("add", [n, 1]).get(timeout=30) != n + 1)
    assert os.waitpid(pid, 0)[1] == 0
assert app.send_task("add", [1, 1]).get(timeout=30) == 2
"""

FORKS_WHILE_WAITING = """
import contextlib, os, sys, threading
from celery import Celery
from celery.exceptions import TimeoutError
import kubemq_celery

app = Celery(backend=sys.argv[1])

def wait(timeout, on_interval=None):
    with contextlib.suppress(TimeoutError):
        app.AsyncResult(sys.argv[2]).get(timeout, interval=0.2, on_interval=on_interval)

waiting = threading.Event()
threading.Thread(target=wait, args=[600, waiting.set], daemon=True).start()
waiting.wait()
statuses = set()
for _ in range(12):
    children = []
    for _ in range(5):
        if not (pid := os.fork()):
            wait(0.25)
            os._exit(0)
        children.append(pid)
    statuses |= {os.waitpid(pid, 0)[1] for pid in children}
print(statuses, flush=True)
os._exit(0)
"""

WAITS_IN_A_CALL = """
import pathlib, sys, threading, time
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings

client = Client(Settings.read(sys.argv[1], {}))
(thread := threading.Thread(target=client.peek, args=[sys.argv[2]])).start()
place = pathlib.Path(f"/proc/self/task/{thread.native_id}/wchan")
try:
    while True:
        print(place.read_text())
        time.sleep(0.01)
except OSError:
    thread.join()
"""

FORKS_DURING_A_CALL = """
import os, sys, threading, time
from kubemq_celery_common import _forks
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings

client = Client(Settings.read(sys.argv[1], {}))
client.ping()
_forks._PATIENCE, began, pinged = 60, time.monotonic(), []

def ping_during_the_fork():
    while not _forks._forking:
        time.sleep(0.001)
    pinged.append(client.ping())

threading.Thread(target=client.peek, args=[sys.argv[2], 1, 3]).start()
while not _forks._calling:
    time.sleep(0.001)
threading.Thread(target=ping_during_the_fork, daemon=True).start()
if not (pid := os.fork()):
    print(time.monotonic() - began > 2.9, pinged, bool(client.ping()), flush=True)
    os._exit(0)
while not pinged:
    time.sleep(0.01)
sys.exit(os.waitpid(pid, 0)[1])
"""

FORKS_AS_A_CALL_ENDS = """
import os, sys, threading
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from grpc import _observability

client = Client(Settings.read(sys.argv[1], {}))
client.ping()
(thread := threading.Thread(target=_observability._plugin_lock.acquire)).start()
thread.join()
if not (pid := os.fork()):
    os._exit(not client.ping())
os._exit(os.waitpid(pid, 0)[1] != 0)
"""


def test_a_child_does_not_inherit_the_lock_that_each_call_takes(kubemq_url):
    subprocess.run([sys.executable, "-c", FORKS_AS_A_CALL_ENDS, kubemq_url], check=True, timeout=50)


def test_a_fork_lets_a_call_end_and_holds_back_the_next(kubemq_url, kubemq_prefix):
    command = [sys.executable, "-c", FORKS_DURING_A_CALL, kubemq_url, kubemq_prefix + "empty"]
    assert subprocess.check_output(command, text=True, timeout=50) == "True [] True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has epoll")
def test_a_call_does_not_wait_in_an_engine_that_a_child_would_inherit(kubemq_url, kubemq_prefix):
    def places(**variables):
        env = {key: value for key, value in os.environ.items() if key != "GRPC_EXPERIMENTS"}
        command = [sys.executable, "-c", WAITS_IN_A_CALL, kubemq_url, kubemq_prefix + "empty"]
        return subprocess.check_output(command, env=env | variables, text=True)

    if "poll" not in places(GRPC_EXPERIMENTS=""):
        pytest.skip("this kernel does not say where a thread waits, or gRPC has changed")
    assert "poll" not in places()


def test_children_forked_while_a_thread_waits_are_not_aborted(kubemq_url, kubemq_prefix):
    command = [sys.executable, "-c", FORKS_WHILE_WAITING, kubemq_url, kubemq_prefix + "task"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "{0}\n", done.stderr


@sized("tasks", 20, 100)
def test_children_that_are_replaced_after_each_task_publish_and_store(deployment, tasks):
    deployment.configure(result_backend=deployment.url)
    worker = deployment.worker("--max-tasks-per-child", "1")
    results = [deployment.send("spawn", key) for key in range(tasks)]
    assert len({result.get(timeout=150) for result in results}) == tasks
    deployment.wait_for_count(tasks)
    assert worker.stop() == 0
    assert sorted(deployment.ran()) == list(range(tasks))
    assert not GRPC_NOISE.findall(worker.log), worker.log


def test_a_hard_time_limit_leaves_the_worker_working(deployment):
    deployment.configure(result_backend=deployment.url)
    deployment.worker(concurrency=1)
    for n in range(3):
        with pytest.raises(TimeLimitExceeded):
            deployment.send("work", n, 60, time_limit=0.5).get(timeout=30)
        assert deployment.send("add", n, 1).get(timeout=30) == n + 1


@sized("forks", "40", "200")
def test_a_web_server_forks_after_publishing(deployment, forks):
    deployment.worker(result_backend=deployment.url)
    command = [sys.executable, "-W", "ignore", "-c", WEB_SERVER, deployment.url, deployment.queue]
    done = subprocess.run([*command, forks], capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_hundred_greenlets_overlap(deployment, tmp_path):
    deployment.configure(result_backend=deployment.url, task_acks_late=True)
    deployment.worker(pool="gevent", concurrency=100)
    results = [deployment.send("work", key, 0, str(tmp_path / "gate")) for key in range(100)]
    deployment.wait_for_count(100, "start")
    (tmp_path / "gate").touch()
    assert [result.get(timeout=60) for result in results] == list(range(100))


def test_eventlet_is_refused_by_name(deployment):
    worker = deployment.worker(pool="eventlet", wait=False)
    assert worker.wait() != 0
    assert "cannot be used with eventlet" in worker.log
