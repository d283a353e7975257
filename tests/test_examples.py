"""Each example runs as examples/README.md says, with a real worker."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.deployment import ROOT, wait_until

DEMO_RESULTS = [
    "add(4, 6) = 10",
    "five tasks at once = [0, 2, 4, 6, 8]",
    "add(20, 22), a second later = 42",
    "divide(1, 0) raised ZeroDivisionError",
]


@pytest.fixture
def start(kubemq_url):
    """Starts Python in an example's folder, and ends it after the test."""
    processes = []

    def start(example, arguments):
        process = subprocess.Popen(
            [sys.executable, *arguments.split()],
            cwd=ROOT / "examples" / example,
            env={**os.environ, "KUBEMQ_URL": kubemq_url},
            start_new_session=True,
        )
        processes.append(process)

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(script, *arguments, **env):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def request(port, path, body=None):
    opener = build_opener(ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", body, timeout=60) as response:
        return json.load(response)


def result_of(port, job):
    path = f"/jobs/{job['id']}"
    wait_until(lambda: request(port, path)["state"] != "PENDING")
    return request(port, path)


def test_the_demo_brings_its_own_broker():
    demo = run("quickstart/demo.py")
    assert demo.stdout.splitlines()[-4:] == DEMO_RESULTS, demo.stderr
    assert (demo.returncode, demo.stderr) == (0, "")


def test_the_demo_uses_the_server_it_is_given(kubemq_url, kubemq_broker):
    demo = run("quickstart/demo.py", kubemq_url)
    assert demo.stdout.splitlines()[-4:] == DEMO_RESULTS, demo.stderr
    assert "celery" in kubemq_broker.channels()


def test_the_demo_names_a_server_that_does_not_answer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        demo = run("quickstart/demo.py", f"kubemq://{address}")
    assert demo.returncode == 1
    assert address in demo.stderr
    assert "Traceback" not in demo.stderr


@pytest.mark.parametrize("url", ["localhost:50000", "redis://localhost", "kubemq://localhost:x"])
def test_the_demo_explains_a_bad_url(url):
    demo = run("quickstart/demo.py", url)
    assert demo.returncode == 1
    assert demo.stderr.startswith("Bad KubeMQ URL")


def test_the_canvas_workflow_counts_words(start, kubemq_url):
    start("canvas", "-m celery -A tasks worker -c 2")
    workflow = run("canvas/workflow.py", KUBEMQ_URL=kubemq_url)
    assert workflow.stdout.splitlines() == ["the 5", "worker 3"], workflow.stderr


def test_a_django_view_starts_a_task_and_another_reports_it(start, port):
    start("django_app", "-m celery -A mysite worker -c 2")
    start("django_app", f"manage.py runserver --noreload {port}")
    wait_until(lambda: listening(port))
    job = request(port, "/jobs", b"title=Celery+on+KubeMQ")
    assert result_of(port, job) == {"state": "SUCCESS", "result": "celery-on-kubemq"}


def test_a_fastapi_route_starts_a_task_and_another_reports_it(start, port):
    start("fastapi_app", "-m celery -A tasks worker -c 2")
    start("fastapi_app", f"-m uvicorn api:app --port {port}")
    wait_until(lambda: listening(port))
    job = request(port, "/jobs?text=hello", b"")
    digest = hashlib.sha256(b"hello").hexdigest()
    assert result_of(port, job) == {"state": "SUCCESS", "result": digest}
    assert request(port, f"/jobs/{job['id']}/result") == {"result": digest}
