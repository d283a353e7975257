"""``celery kubemq scheduled``."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from tests.support.commands import ask


def listed(deployment, *options):
    return ask(deployment, "scheduled", "list", "-Q", deployment.queue, *options)


def test_list_shows_and_filters_what_is_scheduled(deployment):
    eta = datetime.now(timezone.utc).replace(microsecond=0) + timedelta(days=3)
    far = deployment.app.send_task("odd\x1b[2J\nname", ["é"], {"n": 1}, eta=eta)
    near = deployment.send("work", "near", countdown=600)
    old = deployment.new_app(task_protocol=1).tasks["add"].apply_async((1, 2), countdown=7200)
    deployment.send("work", "elsewhere", countdown=600, queue=deployment.name("other"))

    rows = listed(deployment)
    assert [(row["id"], row["args"]) for row in rows[:2]] == [
        (near.id, "('near',)"),
        (old.id, "[1, 2]"),
    ]
    assert rows[2:] == [
        {
            "id": far.id,
            "task": "odd\x1b[2J\nname",
            "queue": deployment.queue,
            "eta": eta.isoformat(),
            "attempt": 1,
            "args": "['é']",
            "kwargs": "{'n': 1}",
            "error": None,
            "arguments": [["é"], {"n": 1}],
        }
    ]
    assert listed(deployment, "--task", " add ", "--task", "work", "--limit", "1") == rows[:1]
    _, table = deployment.run("kubemq", "scheduled", "list", "--id", far.id)
    assert len(table.splitlines()) == 2 and r"odd\x1b[2J\nname" in table


def test_cancel_needs_no_worker_and_tells_those_who_wait(deployment):
    deployment.configure(result_backend=deployment.url)
    work = deployment.app.tasks["work"]
    soon, kept, far = (deployment.send("work", 0, countdown=each) for each in (25, 3600, 3 * 86400))
    member = work.signature([0], countdown=3600, task_id=deployment.name("member"))
    body = chord([member], work.signature())()

    ids = [soon.id, far.id, member.id]
    done = ask(deployment, "scheduled", "cancel", "--id", *ids, "--id", "unknown", status=1)
    assert done == {"cancelled": sorted(ids), "not_found": ["unknown"]}
    assert [row["id"] for row in listed(deployment)] == [kept.id]
    with pytest.raises(TaskRevokedError):
        far.get(timeout=30)
    with pytest.raises((ChordError, TaskRevokedError)):
        body.get(timeout=30)


def test_listing_beside_a_worker_runs_each_task_once_and_none_early(deployment):
    deployment.worker()
    eta = datetime.now(timezone.utc) + timedelta(seconds=10)
    on_the_ladder = set()
    for key in range(600):
        sent = deployment.send("work", key, eta=eta)
        # A later one may be in the server's own delay, where nothing can see it.
        if datetime.now(timezone.utc) < eta - timedelta(seconds=5):
            on_the_ladder.add(sent.id)
    for _ in range(2):
        ids = [row["id"] for row in listed(deployment, "--limit", "0")]
        assert len(set(ids)) == len(ids)
        if datetime.now(timezone.utc) < eta - timedelta(seconds=1):
            assert set(ids) >= on_the_ladder
    assert min(each["at"] for each in deployment.wait_for_count(600)) >= eta.timestamp()
    assert sorted(deployment.ran()) == list(range(600))
