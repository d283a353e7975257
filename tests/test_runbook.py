"""Each incident of the manual's runbook is put right by its commands, with real workers."""

import re
import shlex

import pytest

from tests.support.commands import run
from tests.support.deployment import ROOT

#: The manual's tasks, and those of ours that play them.
CAST = {"shop.charge": "flaky", "shop.report": "work", "shop.refresh": "add"}


@pytest.fixture
def follow(deployment):
    """Return a call that runs an incident's commands, and returns what they printed."""
    options = {"namespace": deployment.prefix, "dead_letter_failures": True}
    deployment.configure(broker_transport_options=options, task_default_queue="celery")
    deployment.queue = "celery"
    page = (ROOT / "docs" / "operations.md").read_text()

    def follow(incident, mend=None, **names):
        block = re.search(rf"^### {incident}\n.*?^```sh\n(.*?)^```", page, re.M | re.S)[1]
        printed = []
        for line in block.splitlines():
            if line.startswith("# Mend"):
                mend()
                continue
            words = [(CAST | names).get(each, each) for each in shlex.split(line)]
            assert words[:4] == ["celery", "-A", "app", "kubemq"]
            result = run(deployment, *words[4:])
            assert result.exit_code == 0, result.output
            printed.append(result.stdout)
        return printed

    return follow


def test_a_task_keeps_failing(deployment, follow, tmp_path):
    deployment.worker()
    for _ in range(5):
        deployment.send("flaky", str(tmp_path / "number"))
    deployment.wait_for_size(5, "kombu.dead-letters")
    printed = follow("A task keeps failing", lambda: (tmp_path / "number").write_text("1"))
    assert printed[0].split()[3:] == ["flaky", "celery", "5"]
    assert printed[1].count("FileNotFoundError") == 3
    deployment.wait_for_count(5)
    deployment.wait_for_size(0, "kombu.dead-letters")


def test_a_deploy_removed_a_task(deployment, follow):
    deployment.worker(pool="solo")
    removed = deployment.app.send_task("shop.old_export")
    deployment.app.send_task("shop.old_export", countdown=3600)
    deployment.send("work", "kept", countdown=3600)
    deployment.wait_for_size(1, "kombu.dead-letters")
    assert removed.id in follow("A deploy removed a task")[0]
    deployment.wait_for_size(0, "kombu.dead-letters")
    deployment.wait_for(lambda: deployment.counts().scheduled == 1)


def test_a_queue_backs_up(deployment, follow, tmp_path):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    deployment.send("work", "slow", 0, str(tmp_path / "gate"))
    deployment.worker(concurrency=1)
    deployment.worker("-Q", "reports", pool="solo")
    for key in range(20):
        deployment.send("work", key)
        deployment.send("add", 1, 2)
    deployment.send("spin", "urgent", 0)
    deployment.wait_for_size(41)
    printed = follow("A queue backs up")
    assert printed[0].splitlines()[1].split()[:3] == ["celery", "41", "1"]
    assert printed[2:] == ["20 moved.\n", "20 deleted.\n"]
    assert [each["key"] for each in deployment.wait_for_count(20)] == list(range(20))
    deployment.wait_for_size(1)
    (tmp_path / "gate").touch()
    assert [each["key"] for each in deployment.wait_for_count(22)[20:]] == ["slow", "urgent"]


def test_a_scheduled_task_must_run_now(deployment, follow):
    deployment.worker(pool="solo")
    sent = [deployment.send("work", key, countdown=86400) for key in range(3)]
    assert sent[1].id in follow("A scheduled task must run now", TASK_ID=sent[1].id)[0]
    assert deployment.wait_for_count(1)[0]["key"] == 1
    deployment.wait_for(lambda: deployment.counts().scheduled == 2)
