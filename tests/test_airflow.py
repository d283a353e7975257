"""The recipe for Airflow, in an environment of its own: ``make airflow``."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys

import pytest

from tests.support.deployment import ROOT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture
def airflow(tmp_path):
    """The path of the ``airflow`` command, installed as the manual says for uv."""
    uv, venv = [sys.executable, "-m", "uv", "--quiet", "--no-config"], tmp_path / "venv"
    (override := tmp_path / "override.txt").write_text("protobuf>=5.29.1")
    ours = [ROOT / "packages" / name for name in ("common", "transport", "result-backend")]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    install = ["pip", "install", "--compile-bytecode", "--python", venv, "--override", override]
    subprocess.run([*uv, *install, "-r", ROOT / "requirements" / "airflow.txt", *ours], check=True)
    return venv / "bin" / "airflow"


def test_a_dag_fans_out_with_kubemq_as_broker_and_backend(
    airflow, kubemq_url, kubemq_prefix, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"{kubemq_url}/{kubemq_prefix}airflow"
    env = {
        "PATH": f"{airflow.parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
        "AIRFLOW__CELERY__BROKER_URL": url,
        "AIRFLOW__CELERY__RESULT_BACKEND": url,
        # The rest has nothing to do with KubeMQ.
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "examples" / "airflow" / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW__API__HOST": "127.0.0.1",
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}",
        "AIRFLOW__CELERY__WORKER_CONCURRENCY": "2",
        "SCARF_ANALYTICS": "false",
        "C_FORCE_ROOT": "1",
    }
    processes = {}

    def start(name, *arguments):
        with (tmp_path / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                [airflow, *arguments], env=env, stdout=log, stderr=log, start_new_session=True
            )
        return processes[name]

    def log_of(name):
        return (tmp_path / f"{name}.log").read_text()

    def logs():
        return "\n".join(f"--- {name}\n{log_of(name)[-4000:]}" for name in processes)

    def states(table):
        with contextlib.closing(sqlite3.connect(tmp_path / "airflow.db", timeout=60)) as database:
            return [state for (state,) in database.execute(f"SELECT state FROM {table}")]

    def wait_for(condition):
        def has_died():
            return any(process.poll() for process in processes.values())

        wait_until(lambda: has_died() or condition(), 300, logs, pause=0.5)
        assert not has_died(), logs()

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        assert start("migrate", "db", "migrate").wait() == 0, logs()
        assert start("parse", "dags", "reserialize").wait() == 0, logs()
        start("api", "api-server", "--apps", "execution")
        start("worker", "celery", "worker", "--skip-serve-logs", "--without-mingle")
        wait_for(answers)
        start("scheduler", "scheduler", "--skip-serve-logs")
        wait_for(lambda: {"success", "failed"} & set(states("dag_run")))

        assert states("task_instance") == ["success"] * 10, logs()
        (total,) = tmp_path.glob("logs/dag_id=fan_out/*/task_id=total/*.log")
        assert "The total is 140." in total.read_text()
        # The executor learns this from the result backend.
        heard = "Received executor event with state success"
        wait_for(lambda: log_of("scheduler").count(heard) == 10)
        assert "Traceback" not in log_of("scheduler") + log_of("worker"), logs()
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
