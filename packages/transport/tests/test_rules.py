"""Routing, priority levels, the ladder, the window and journal accounts, which need no server."""

import random
from collections import Counter

import pytest

from kubemq_celery._model.channels import RUNGS, TOP_LEVEL
from kubemq_celery._model.credit import Credit, Share
from kubemq_celery._model.journal import Account
from kubemq_celery._model.ladder import Ladder
from kubemq_celery._model.records import Record, Table, entries
from kubemq_celery._model.routing import Binding, QueueSpec, matches
from kubemq_celery._model.salvage import Progress
from kubemq_celery._model.window import Window
from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings


def by_the_book(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(by_the_book(pattern[1:], words[n:]) for n in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and by_the_book(pattern[1:], words[1:])


def test_topics_match_as_amqp_says():
    rng = random.Random(3)
    for _ in range(5000):
        pattern = rng.choices(["a", "b", "a+", "*", "#"], k=rng.randint(0, 4))
        words = rng.choices(["a", "b", "a+", "aa"], k=rng.randint(0, 4))
        binding = Binding("exchange", "topic", ".".join(pattern), "queue")
        assert matches(binding, ".".join(words)) == by_the_book(pattern, words)


@pytest.mark.parametrize("top", [0, 1, 9, 10, 11, 255])
def test_levels_keep_the_order_of_priorities(top):
    queue = QueueSpec("queue", max_priority=top)
    levels = [queue.level_of(priority) for priority in range(300)]
    assert levels == sorted(levels)
    assert set(levels) == set(queue.levels) == set(range(min(top, TOP_LEVEL) + 1))


@pytest.mark.parametrize(("cap", "retention"), [(43200, 86400), (86400, 3600), (30, 60)])
def test_any_delay_steps_down_within_the_server_s_limits_and_is_never_late(cap, retention):
    ladder, rng = Ladder.within(cap, retention), random.Random(4)
    for due in [
        3 * 86400,
        30 * 86400,
        *(rng.uniform(0, 10**n) for n in range(6) for _ in range(9)),
    ]:
        now = 0.0
        while (rung := ladder.rung_for(due - now)) is not None:
            leaves = ladder.leaves_at(rung, now, due)
            assert rung < RUNGS and 0 < leaves - now <= retention / 3 + 1e-6
            now = leaves
        assert 0 < due - now <= timings.early_enough


def test_the_window_follows_demand_and_keeps_to_the_prefetch_limit():
    window, rooms = Window(max_batch=8), []
    assert window.room() == 0
    for _ in range(5):
        window.found_empty()
        rooms.append(room := window.room())
        window.buffered = room
        for _ in range(room):
            window.served()
        assert window.room() == 0
    assert rooms == [1, 2, 4, 8, 8]
    window.found_empty()
    window.limit, window.delivered = 5, 3
    assert window.room() == 2


@pytest.mark.parametrize("is_worker", [True, False])
def test_only_a_worker_asks_for_more_before_it_has_run_dry(is_worker):
    window = Window(max_batch=64, limit=4, may_run_ahead=is_worker)
    window.open_wide()
    for _ in range(4):
        window.arrived()
    window.served()
    window.settled(0)
    assert window.room() == is_worker
    window.shut()
    assert window.room() == 0


@pytest.mark.parametrize(("extra", "asks"), [(0, True), (1, False), (2, True)])
def test_a_consumer_asks_in_smaller_steps_unless_its_tasks_are_quick(extra, asks):
    credit = Credit()
    (line,) = credit.route({"dispatcher": ["queue"]})
    line.limit, line.busy = 3, True
    credit.lend(4, extra)
    assert (line.lent > 3) == asks


@pytest.mark.parametrize(("allowed", "gap", "ahead"), [(1, 0.001, 1), (1, 0.02, 0), (0, 0.001, 0)])
def test_the_window_goes_past_the_limit_only_for_quick_tasks(allowed, gap, ahead):
    window = Window(max_batch=64, limit=8, may_run_ahead=allowed, delivered=200)
    for number in range(200):
        window.settled(number * gap)
    assert bool(window.extra(200 * gap)) == ahead
    assert window.extra(200 * gap + 0.3) == 0


def test_an_account_tells_held_spent_and_stray_messages_apart():
    account = Account()
    assert all(account.hold(key, 1) for key in ("first", "second", "third"))
    account.settle("first")
    account.settle("third")
    assert (account.spent_in_front(), account.unnoted) == (1, {"first", "third"})
    assert list(map(account.judge, ["first", "second", "late"])) == ["spent", "held", "stray"]
    assert not account.hold("late", 1)  # It is already on its way back.


def test_credit_is_never_overdrawn_whatever_is_lost():
    rng = random.Random(5)
    for _ in range(200):
        credit, room, given = Credit(), rng.randint(1, 9), Counter()
        credit.route({name: [name] for name in "abc"[: rng.randint(1, 3)]})
        held = 0
        for _ in range(50):
            credit.lend(room - held, 0)
            assert held + credit.lent <= room
            line = rng.choice(list(credit.lines.values()))
            count = rng.randint(0, line.lent)
            spent = line.limit if rng.random() < 0.2 else line.spent + count
            given[line.id] += count
            assert line.hear(Share(line.id, spent, given[line.id], rng.random() < 0.7, True), count)
            held = rng.randint(0, held + count)
        assert not line.hear(Share(line.id, line.spent, line.messages + 1, True, True), 0)


def test_all_readers_of_a_log_agree_on_who_won_a_claim():
    rng = random.Random(6)
    for _ in range(200):
        log = [Record("claim", "x", (rng.randint(1, 5), rng.choice("abc"))) for _ in range(12)]
        whole, resumed, cut = Table(), Table(), rng.randrange(12)
        for record in log[:cut]:
            whole.add(record, 0.0)
        # A checkpoint may already have some of the entries that are then replayed.
        for line in entries(whole.all().items()).splitlines():
            assert resumed.apply(line)
        for table, start in ((whole, cut), (resumed, rng.randint(0, cut))):
            for record in log[start:]:
                table.add(record, 0.0)
        first_of_highest = max(log, key=lambda record: record.fields[0])
        assert list(whole.all()) == list(resumed.all()) == [first_of_highest]


def test_a_salvage_copies_each_sequence_once_in_any_order():
    rng, progress, copied = random.Random(7), Progress(), []
    while len(copied) < 300:
        page = [Message("", b"", sequence=n) for n in rng.sample(range(1, 301), 20)]
        copied += (new := [each.sequence for each in page if progress.is_new(each)])
        progress.add(new, until=5.0)
        progress = Progress.load(progress.dump())
        assert progress.missing == max(copied) - min(copied) + 1 - len(copied)
    assert sorted(copied) == list(range(1, 301))
    assert progress.is_new(Message("", b"", sequence=1, timestamp=6.0))  # The channel is a new one.
