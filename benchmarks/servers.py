"""The three brokers, each on loopback with its data in a temporary folder."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from kombu import Connection
from kombu.exceptions import OperationalError

from pytest_kubemq import KubeMQProcess

#: Debian's /usr/sbin/rabbitmq-server is a wrapper that switches to the system's own node.
RABBITMQ = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")


def missing(brokers):
    """Return a line for each broker that cannot be started."""
    needs = {
        "kubemq": (os.environ.get("KUBEMQ_SERVER_BIN", ""), "set KUBEMQ_SERVER_BIN to its binary"),
        "redis": ("redis-server", "apt install redis-server"),
        "rabbitmq": (RABBITMQ, "apt install rabbitmq-server"),
    }
    absent = [name for name in brokers if not shutil.which(needs[name][0])]
    return [f"No {name} server: {needs[name][1]}" for name in absent]


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def kubemq(profile="community"):
    with KubeMQProcess(os.environ["KUBEMQ_SERVER_BIN"], profile=profile) as server:
        yield server.url


@contextlib.contextmanager
def redis():
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--appendonly", "yes"]
    with (
        tempfile.TemporaryDirectory() as folder,
        running(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        yield answering(f"redis://127.0.0.1:{port}", server)


@contextlib.contextmanager
def rabbitmq():
    port, mapper = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        env = {
            **os.environ,
            "HOME": folder,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper,
            "RABBITMQ_NODENAME": "bench@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": port,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_MNESIA_BASE": folder,
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
        }
        quiet = {"env": env, "cwd": folder, "stdout": subprocess.DEVNULL}
        # Left to itself, RabbitMQ would start a port mapper that outlives it.
        with running(["epmd"], **quiet), running([RABBITMQ], **quiet) as server:
            yield answering(f"amqp://127.0.0.1:{port}", server)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def answering(url, server):
    while server.poll() is None:
        with Connection(url) as connection, contextlib.suppress(OperationalError):
            connection.ensure_connection(max_retries=0)
            return url
        time.sleep(0.1)
    raise SystemExit(f"{server.args[0]} exited with status {server.returncode}")
