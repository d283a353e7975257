"""Signals, children, proxies and refusals, as real deployments have them."""

import contextlib
import socket
import threading

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from tests.support.deployment import after
from tests.support.proxy import Proxy

ALARMS = """
import random, signal
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings

class Alarm(Exception):
    pass

def ring(*_):
    raise Alarm

signal.signal(signal.SIGALRM, ring)
client, channel = Client(Settings.read(app.conf.broker_url, {})), app.conf.task_default_queue
rng = random.Random(1)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.004))
        while True:
            client.send(Message(channel, b"x"))
            client.take(channel)
            client.publish(Message(channel, b"x"))
    except Alarm:
        pass
print(client.ping().host and "usable")
"""


def test_each_alarm_reaches_its_caller_and_leaves_the_client_usable(deployment):
    assert deployment.script(ALARMS) == "usable\n"


@pytest.mark.parametrize("layout", ["per-task", "shared"])
def test_a_soft_time_limit_during_state_updates_fails_the_task_alone(deployment, layout):
    deployment.configure(
        result_backend=deployment.url, result_backend_transport_options={"result_layout": layout}
    )
    deployment.worker(concurrency=1)
    for _ in range(15):
        with pytest.raises(SoftTimeLimitExceeded):
            deployment.send("report_progress", soft_time_limit=0.1).get(timeout=60)
    assert deployment.send("add", 1, 2).get(timeout=60) == 3


def test_embedded_beat_ticks_after_its_parent_has_used_the_broker(deployment, tmp_path):
    schedule = {"tick": {"task": "work", "schedule": 0.5, "args": ["tick"]}}
    worker = deployment.worker("-B", "--purge", "-s", str(tmp_path / "s"), beat_schedule=schedule)
    deployment.wait_for_count(3)
    assert len(worker.log) < 100_000


def test_a_web_proxy_is_used_only_if_the_option_asks(deployment):
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        proxy = f"http://127.0.0.1:{server.getsockname()[1]}"
        env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        deployment.worker(env=env)
        deployment.script("work.delay('direct')", env=env)
        assert deployment.wait_for_count(1)[0]["key"] == "direct"

        def refuse():
            with server.accept()[0] as connection:
                asked.append(connection.recv(100))

        (thread := threading.Thread(target=refuse)).start()
        app = deployment.new_app(broker_transport_options={"proxy": proxy})
        with pytest.raises(ConnectionFailed), app.connection_for_write() as connection:
            connection.transport.establish_connection()
        thread.join()
    assert asked[0].startswith(f"CONNECT {deployment.url.removeprefix('kubemq://')}".encode())


def test_a_state_is_read_after_an_idle_connection_was_dropped(deployment, kubemq_address):
    deployment.worker(result_backend=deployment.url)
    with Proxy(kubemq_address) as proxy:
        app = deployment.new_app(result_backend=proxy.url)
        task_id = app.send_task("add", [1, 2]).id
        for _ in range(10):
            deployment.wait_for(lambda: app.AsyncResult(task_id).state == "SUCCESS")
            proxy.drop()
            assert app.AsyncResult("unknown").state == "PENDING"


@pytest.mark.parametrize(
    "cause",
    [
        pytest.param("STORE_MAX_QUEUES", marks=pytest.mark.kubemq(max_queues=3)),
        pytest.param("STORE_MAX_SUBSCRIBERS", marks=pytest.mark.kubemq(max_subscribers=1)),
        pytest.param("requires a token", marks=pytest.mark.kubemq(only="fake", token="secret")),
    ],
)
def test_a_refused_worker_stays_up_names_the_cause_and_backs_off(deployment, cause):
    if cause == "STORE_MAX_SUBSCRIBERS":
        client = Client(Settings.read(deployment.url, {}))
        with contextlib.closing(client.follow("kombu.registry", 1, print)) as only:
            only.catch_up()
    elif cause == "STORE_MAX_QUEUES":
        deployment.send("work", "takes the last channel")
    status, output = deployment.run("kubemq", "doctor")
    assert status == 1 and cause in output
    # With no gossip, the first call to be refused is always that of the first heartbeat.
    worker = deployment.worker("--without-gossip", wait=False)
    deployment.wait_for(lambda: "tries are spaced out" in worker.log)
    deployment.wait_for(after(3))
    assert worker.alive and cause in worker.log
    assert worker.log.count("Connected to") <= 5
    assert worker.log.count("broker lost") == 1
    assert worker.stop() == 0


FOLLOWERS = """
import os
from kubemq_celery._commands.connecting import connect
from kubemq_celery._model.records import queue_record

def start_and_end(number):
    server = connect(app)
    assert len(server.known()) == number
    server.registry.put(queue_record(f"queue{number}"))
    server.registry.follower().stop()

for number in range(25):
    if not os.fork():
        start_and_end(number)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.kubemq(max_subscribers=8)
def test_processes_that_come_and_go_use_up_no_subscriptions_and_miss_no_record(deployment):
    assert deployment.script(FOLLOWERS) == ""


@pytest.fixture
def report_of(kubemq_broker):
    """With no QueuesInfo, a queue's first reader cannot tell whether others have read before it."""
    return lambda count: f"deleted {'up to ' * (kubemq_broker.profile == 'current')}{count} unread"


#: Under a limit on the count, a pad would find no room, and drop one more task.
ROOM_FOR_FIVE = pytest.mark.kubemq(max_queue_bytes=550_000)


def overflow(deployment):
    for key in range(25):
        deployment.send("work", key, headers={"ballast": "x" * 100_000})


@ROOM_FOR_FIVE
def test_tasks_that_the_store_drops_are_reported(deployment, report_of):
    overflow(deployment)
    _, findings = deployment.run("kubemq", "doctor")
    assert report_of(20) in findings and "STORE_MAX_QUEUE_SIZE" in findings


@ROOM_FOR_FIVE
def test_a_worker_warns_of_tasks_that_the_store_dropped(deployment, report_of):
    overflow(deployment)
    worker = deployment.worker()
    deployment.wait_for(lambda: report_of(20) in worker.log)
    assert sorted(entry["key"] for entry in deployment.wait_for_count(5)) == [*range(20, 25)]


@pytest.mark.kubemq(only="fake", token="new")
@pytest.mark.parametrize("option", ["auth_token", "auth_token_file"])
def test_a_token_is_rotated_with_no_restart(deployment, tmp_path, option):
    (path := tmp_path / "token").write_text("old\n")
    given = path.read_text if option == "auth_token" else str(path)
    deployment.configure(broker_transport_options={option: given})
    with pytest.raises(Exception, match="rejected the token"):
        deployment.send("work", "refused", retry=False)
    path.write_text("new\n")
    deployment.worker()
    deployment.send("work", "accepted")
    assert deployment.wait_for_count(1)[0]["key"] == "accepted"
