"""``celery kubemq repair``, after a crash of the server, for what another client's Get holds."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.holder import holding

pytestmark = pytest.mark.kubemq(profile="community")


def repair(url, store, *options):
    """Run the command with no app."""
    command = [sys.executable, "-m", "celery", "-b", url, "kubemq", "repair", "--store", store]
    done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def crash_while_holding(deployment, broker, queue, keys):
    """Strand tasks behind a queue's first Get, which a real crash always leaves behind."""
    for key in keys[:-1]:
        deployment.send("work", key, queue=queue)
    with holding(broker.address, queue, len(keys) - 1):
        deployment.send("work", keys[-1], queue=queue)  # The store is flushed by it.
        broker.restart(kill=True)


@pytest.mark.parametrize("folder", ["store", pytest.param("host", marks=pytest.mark.slow)])
def test_stranded_tasks_run_once_and_finished_ones_not_again(deployment, own_broker, folder):
    other = deployment.name("other")
    worker = deployment.worker("-Q", other)
    deployment.send("work", "finished", queue=other)
    deployment.wait_for_count(1)
    assert worker.stop() == 0
    crash_while_holding(deployment, own_broker, deployment.queue, range(5))
    worker = deployment.worker("-Q", f"{deployment.queue},{other}")
    deployment.wait_for(lambda: "hides messages of" in worker.log)
    assert "celery kubemq repair --store" in deployment.run("kubemq", "doctor")[1]
    # The Get does not have the last task, so now and then the worker salvages that by itself.
    salvaged = deployment.ran()[1:]
    assert salvaged in ([], [4])

    (clients,) = own_broker.store.glob("*/clients.dat")
    store = own_broker.store if folder == "store" else f" {clients.parent}/ "
    status, output = repair(deployment.url, store, "--json")
    assert status == 0 and json.loads(output)["freed"] in (4, 5 - len(salvaged))
    deployment.wait_for_count(6)
    assert repair(deployment.url, store) == (0, "Freed 0 task(s).\n")
    deployment.wait_for(lambda: "is in use again" in worker.log)
    deployment.send("work", "afterwards")
    deployment.wait_for_count(7)
    assert worker.stop() == 0
    assert sorted(deployment.ran("start"), key=str) == [*range(5), "afterwards", "finished"]


def test_a_watcher_repairs_after_each_restart(deployment, own_broker):
    own_broker.stop()
    watcher = deployment.celery("kubemq", "repair", "--watch", "--store", str(own_broker.store))
    deployment.wait_for(lambda: "Waiting for the server" in watcher.log)
    own_broker.start()
    queues = [deployment.name(f"q{number}") for number in range(2)]
    for number, queue in enumerate(queues):
        crash_while_holding(deployment, own_broker, queue, [2 * number, 2 * number + 1])
        worker = deployment.worker("-Q", queue)
        deployment.wait_for_count(2 * number + 2)
        assert worker.stop() == 0
    assert sorted(deployment.ran("start")) == list(range(4))
    assert watcher.alive, watcher.log


def test_a_wrong_folder_is_named(own_broker, tmp_path):
    (clients,) = own_broker.store.glob("*/clients.dat")
    for name, content in {"junk": b"junk", "stale": clients.read_bytes()}.items():
        os.mkdir(tmp_path / name)
        (tmp_path / name / "clients.dat").write_bytes(content)
    own_broker.restart(keep_data=False, kill=True)
    os.mkdir(tmp_path / "empty")
    for name, options, reason in [
        ("missing", (), "is not a folder"),
        ("missing", ["--watch"], "is not a folder"),
        ("empty", (), "is not a KubeMQ store"),
        ("empty", ["--watch"], "is not a KubeMQ store"),
        ("junk", (), "is not a client list"),
        ("stale", (), "is not the store of the server"),
    ]:
        status, output = repair(own_broker.url, tmp_path / name, *options)
        assert status == 1
        assert output.startswith(f"Error: '{tmp_path / name}") and reason in output
