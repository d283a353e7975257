"""Run the whole quick start: a broker, a worker for tasks.py, and send.py."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kombu import Connection
from kombu.exceptions import OperationalError

from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.url import parse_url
from pytest_kubemq import FakeKubeMQ

HERE = Path(__file__).parent
WORKER = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--concurrency=2"]


@contextlib.contextmanager
def running(command: list[str], **options) -> Iterator[None]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.terminate()


def check(url: str) -> None:
    """A worker would wait for a missing server for ever, so look first."""
    try:
        parse_url(url)
        with Connection(url) as connection:
            connection.ensure_connection(max_retries=0)
            print("Broker:", connection.as_uri(), flush=True)
    except (ConfigurationError, OperationalError) as error:
        sys.exit(str(error))


def run(url: str) -> int:
    place = {"cwd": HERE, "env": {**os.environ, "KUBEMQ_URL": url}}
    with tempfile.TemporaryFile("w+") as log:
        print("Starting a worker: celery -A tasks worker", flush=True)
        with running(WORKER, stdout=log, stderr=log, start_new_session=True, **place):
            status = subprocess.call([sys.executable, "send.py"], **place)
        if status:
            log.seek(0)
            print("The worker's log:", log.read(), sep="\n", file=sys.stderr)
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="kubemq://HOST:PORT; default: a fake broker")
    url = parser.parse_args().url
    if url:
        check(url)
        return run(url)
    with FakeKubeMQ() as broker:
        print("Broker:", broker.url, "(the in-memory fake)")
        return run(broker.url)


if __name__ == "__main__":
    sys.exit(main())
