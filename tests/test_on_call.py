"""Selecting waiting, scheduled and dead tasks, and acting on them."""

import random
import signal
from collections import Counter
from datetime import datetime

import pytest
from celery import chain, chord
from celery.exceptions import ChordError
from kombu import Queue
from kombu.utils import json

from kubemq_celery._commands import output
from kubemq_celery._commands.connecting import connect
from kubemq_celery._store.readers import visit
from kubemq_celery_common.reading import pad
from tests.support.commands import ask, problems, run
from tests.support.interposer import FREEZE, Interposer

SHELVES = ["waiting", "scheduled", "dead-letters"]


def shelve(deployment, shelf, names, queue=None):
    """Put a task of each name on a shelf, with its number as argument, and return their IDs."""
    queue, server = queue or deployment.queue, connect(deployment.app)
    options = {"countdown": 3600} if shelf == "scheduled" else {}
    with deployment.app.producer_or_acquire() as producer:
        send = deployment.app.send_task
        ids = [
            send(e, [n], queue=queue, producer=producer, **options).id for n, e in enumerate(names)
        ]
    if shelf == "dead-letters":
        with visit(server) as visitor, visitor.channel(queue, queue) as reader:
            for page in reader.pages():
                for message in page:
                    server.dead_letter(queue, message, "rejected")
    return ids


def ids_on(deployment, shelf, *options):
    return [row["id"] for row in ask(deployment, shelf, "list", "--limit", "0", *options)]


@pytest.mark.parametrize("shelf", SHELVES)
def test_each_shelf_is_selected_in_the_same_way(deployment, shelf):
    ids = shelve(deployment, shelf, ["shop.charge", "shop.ship", "mail[x]"] * 2)
    elsewhere = shelve(deployment, shelf, ["shop.charge"], other := deployment.name("other"))
    assert sorted(ids_on(deployment, shelf)) == sorted(ids + elsewhere)
    assert ids_on(deployment, shelf, "-Q", f" {other}, ") == elsewhere
    own = ("-Q", deployment.queue)
    assert ids_on(deployment, shelf, *own, "--task", "shop.*") == ids[:2] + ids[3:5]
    assert ids_on(deployment, shelf, *own, "--task", " mail[x] ") == ids[2::3]
    assert ids_on(deployment, shelf, "--id", ids[4], ids[1]) == [ids[1], ids[4]]
    assert ask(deployment, shelf, "list", "--id", "unknown", status=1) == []
    counts = ask(deployment, shelf, "list", "--by-task", "--task", "*.charge")
    assert [(each["queue"], each["count"]) for each in counts] == [
        (deployment.queue, 2),
        (other, 1),
    ]
    cut = run(deployment, shelf, "list", "--limit", "2")
    assert len(cut.stdout.splitlines()) == 3 and "There are 5 more" in cut.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["waiting", "delete", "-f"],
        ["waiting", "move", "--to-queue", "other"],
        ["scheduled", "run"],
        ["scheduled", "cancel"],
        ["dead-letters", "requeue"],
        ["dead-letters", "purge", "-f"],
    ],
    ids=" ".join,
)
def test_an_id_that_is_not_found_exits_with_1_and_the_rest_are_done(deployment, command):
    ids = shelve(deployment, command[0], ["work"] * 3)
    done = ask(deployment, *command, "--id", ids[1], "--id", "unknown", status=1)
    assert done["not_found"] == ["unknown"]
    assert ids_on(deployment, command[0], "-Q", deployment.queue) == ids[::2]


@pytest.mark.parametrize(
    ("shelf", "verb"), [*zip(SHELVES, ["delete", "cancel", "purge"], strict=True)]
)
def test_what_destroys_shows_what_it_would_touch_and_asks(deployment, shelf, verb):
    ids = shelve(deployment, shelf, ["odd\x1b[2J", "kept", "odd\x1b[2J"])
    refused = run(deployment, shelf, verb, "--task", "odd*", input="n\n")
    assert refused.exit_code == 1 and ids_on(deployment, shelf) == ids
    assert r"odd\x1b[2J" in refused.stderr and "these 2 " in refused.stderr
    assert run(deployment, shelf, verb, "--task", "odd*", input="y\n").exit_code == 0
    assert ids_on(deployment, shelf) == ids[1:2]


def test_json_has_arguments_that_can_be_sent_again(deployment):
    arguments = [["x" * 5000, datetime(2030, 1, 2), b"\xff"], {"nested": {"é": [1.5, None]}}]
    deployment.app.send_task("work", *arguments, argsrepr="(secret)")
    listed = run(deployment, "waiting", "list", "--json")
    assert json.loads(listed.stdout)[0]["arguments"] == arguments
    assert "xxx" not in run(deployment, "waiting", "list").stdout


def test_whatever_is_deleted_the_rest_keep_their_order(deployment):
    rng = random.Random(8)
    names = rng.choices("abcd", k=1300)
    left = list(zip(shelve(deployment, "waiting", names), names, strict=True))
    for name, limit in [(names[0], 1), ("a", 5), ("b", 0), ("c", 300)]:
        doomed = [each for each in left if each[1] == name][: limit or None]
        done = ask(deployment, "waiting", "delete", "-f", "--task", name, "--limit", str(limit))
        left = [each for each in left if each not in set(doomed)]
        assert done == {"deleted": len(doomed)}
        assert ids_on(deployment, "waiting") == [task_id for task_id, _ in left]


def test_tasks_are_listed_moved_and_deleted_beside_running_workers(deployment):
    deployment.configure(task_acks_late=True, worker_prefetch_multiplier=1)
    deployment.worker(pool="solo", concurrency=1)
    for key in range(300):
        deployment.send("work", key, 0.01)
        if key >= 250:
            deployment.send("spin", "moved", 0) if key % 2 else deployment.send("add", 0, 0)
    assert ask(deployment, "waiting", "move", "--task", "spin", "--to-queue", "x")["moved"] == 25
    assert ask(deployment, "waiting", "delete", "-f", "--task", "add")["deleted"] == 25
    assert ask(deployment, "waiting", "list", "--by-task", "-Q", "x")[0]["count"] == 25
    deployment.wait_for_count(300)
    assert deployment.ran("start") == list(range(300))


@pytest.mark.parametrize(
    "command",
    [
        ["waiting", "list", "--limit", "0"],
        ["waiting", "move", "--task", "b", "--to-queue", "other"],
        ["scheduled", "run", "--task", "b"],
        ["dead-letters", "requeue", "--task", "b"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("step", ["Send", "Take"])
def test_a_killed_command_loses_no_task(deployment, own_broker, command, step):
    ids = shelve(deployment, command[0], "ab" * 550)
    role = {"waiting": "queue", "scheduled": "delay", "dead-letters": "dead"}[command[0]]
    with Interposer(own_broker.address) as proxy:
        proxy.arm((f"{step} {role}", 5), FREEZE)
        running = deployment.celery("kubemq", *command, broker_url=proxy.url)
        assert proxy.struck.wait(60), running.log
        running.signal(signal.SIGKILL)
    assert run(deployment, "upkeep", "--once").exit_code == 0
    found = [ids_on(deployment, shelf) for shelf in SHELVES]
    counts = Counter(each for shelf in found for each in shelf)
    assert counts.keys() == set(ids) and counts.total() <= len(ids) + 256
    if command[0] != "scheduled":
        assert [each for each in found[SHELVES.index(command[0])] if each in set(ids[::2])] == ids[
            ::2
        ]


def test_long_work_shows_progress_on_a_terminal(monkeypatch, capsys):
    progress = output.Progress()
    monkeypatch.setattr(output.sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_next", 0)
    progress.add(1500)
    progress.close()
    assert capsys.readouterr().err == "1,500 tasks examined\r1,500 tasks examined\n"


def test_queues_watch_keeps_the_table_up_to_date(deployment):
    deployment.send("work", 1)
    watching = deployment.celery("kubemq", "queues", "--watch", "-Q", deployment.queue)
    for count in ("1", "2"):
        rows = lambda: [line.split()[:2] for line in watching.log.splitlines()]  # noqa: E731
        deployment.wait_for(lambda count=count, rows=rows: [deployment.queue, count] in rows())
        deployment.send("work", 1) if count == "1" else watching.signal(signal.SIGINT)
    assert watching.wait() == 0


@pytest.mark.parametrize(
    ("late", "pool", "config"),
    [
        (False, "prefork", {}),
        (True, "threads", {}),
        (True, "solo", {"task_acks_on_failure_or_timeout": False}),
        (False, "solo", {"task_protocol": 1}),
    ],
)
def test_a_task_that_failed_for_good_is_kept_and_replayed(deployment, tmp_path, late, pool, config):
    deployment.configure(
        broker_transport_options={"dead_letter_failures": True},
        result_backend=deployment.url,
        task_acks_late=late,
        **config,
    )
    # Celery sends a retry before it stores RETRY, which could overwrite the next attempt's FAILURE.
    deployment.worker(pool=pool, concurrency=1)
    tasks, path = deployment.app.tasks, tmp_path / "number"
    last = chain(tasks["flaky"].s(str(path)), tasks["add"].s(1))()
    deployment.wait_for(lambda: last.parent.state == "FAILURE")
    (letter,) = deployment.wait_for(lambda: ask(deployment, "dead-letters", "list"))
    assert (letter["reason"], letter["attempts"]) == ("failed", 3)
    assert letter["error"].startswith("FileNotFoundError(") and "in flaky" in letter["traceback"]

    ask(deployment, "dead-letters", "requeue")
    deployment.wait_for(lambda: len(deployment.ran("start")) == 6)
    deployment.wait_for(lambda: deployment.app.AsyncResult(last.parent.id).state == "FAILURE")
    deployment.wait_for(lambda: deployment.size("kombu.dead-letters") == 1)
    path.write_text("41")
    assert ask(deployment, "dead-letters", "requeue") == {"requeued": 1, "left": 0}
    assert deployment.new_app().AsyncResult(last.id).get(timeout=30) == 42
    assert deployment.ran("start") == [0, 1, 2, 0, 1, 2, 0]


def test_a_chord_stays_failed_when_its_member_is_replayed(deployment, tmp_path):
    options = {"dead_letter_failures": True}
    deployment.configure(broker_transport_options=options, result_backend=deployment.url)
    worker = deployment.worker()
    tasks, path = deployment.app.tasks, tmp_path / "number"
    body = chord([tasks["flaky"].s(str(path)), tasks["add"].s(1, 1)], tasks["work"].si("body"))()
    with pytest.raises((ChordError, FileNotFoundError)):
        body.get(timeout=30)
    path.write_text("1")
    assert ask(deployment, "dead-letters", "requeue")["requeued"] == 1
    member = deployment.new_app().AsyncResult(body.parent.results[0].id)
    assert member.get(timeout=30) == 1
    assert worker.stop() == 0
    deployment.wait_for_size(0)
    assert deployment.ran() == [str(path)]


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_pending_retry_shows_its_attempt_and_error_and_runs_now(deployment, tmp_path, protocol):
    deployment.configure(
        task_protocol=protocol, task_annotations={"flaky": {"default_retry_delay": 3600}}
    )
    deployment.worker(pool="solo")
    sent = deployment.send("flaky", str(path := tmp_path / "number"))
    (row,) = deployment.wait_for(lambda: ask(deployment, "scheduled", "list"))
    assert (row["attempt"], row["error"].partition("(")[0]) == (2, "FileNotFoundError")
    path.write_text("1")
    assert ask(deployment, "scheduled", "run", "--id", sent.id) == {"sent": 1, "not_found": []}
    assert deployment.wait_for_count(1)[0]["key"] == str(path)


def test_doctor_does_not_take_a_killed_worker_s_pads_for_tasks(deployment):
    with deployment.app.connection_for_write() as connection:
        Queue(name := deployment.name("other"))(connection).declare()
    connect(deployment.app).client.send_batch([pad(name)] * 3)
    assert ("queues", "warning") not in problems(ask(deployment, "doctor"))


def test_doctor_warns_of_an_unserved_queue_dead_letters_and_a_wrong_namespace(deployment):
    def within(name):
        return {"broker_transport_options": {"namespace": deployment.name(name)}}

    deployment.configure(**within("production"))
    deployment.worker(pool="solo")
    shelve(deployment, "dead-letters", ["work"] * 2, "rejecting")
    deployment.send("work", "key", queue=Queue("unserved"))
    findings = ask(deployment, "doctor")
    assert problems(findings) == [("queues", "warning"), ("dead", "warning")]
    assert "1 task(s) wait on 'unserved'" in str(findings) and "2 dead letter(s)" in str(findings)
    findings = ask(deployment, "doctor", **within("prodution"))
    assert problems(findings) == [("workers", "warning")]
    assert f"some do in the namespace '{deployment.name('production')}'" in str(findings)
