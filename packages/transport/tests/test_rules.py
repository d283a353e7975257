"""Routing, priority levels, the ladder, the window and journal accounts, which need no server."""

import random

import pytest

from kubemq_celery._model.channels import RUNGS, TOP_LEVEL
from kubemq_celery._model.journal import Account
from kubemq_celery._model.ladder import EARLY_ENOUGH, Ladder
from kubemq_celery._model.routing import Binding, QueueSpec, matches
from kubemq_celery._model.window import Window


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
        assert 0 < due - now <= EARLY_ENOUGH


def test_the_window_follows_demand_and_keeps_to_the_prefetch_limit():
    window, rooms = Window(max_batch=8), []
    assert window.room(acks=True) == 0
    for _ in range(5):
        window.found_empty()
        rooms.append(room := window.room(acks=True))
        window.buffered = room
        for _ in range(room):
            window.served()
        assert window.room(acks=True) == 0
    assert rooms == [1, 2, 4, 8, 8]
    window.found_empty()
    window.limit, window.prefetched = 5, 3
    assert (window.room(acks=True), window.room(acks=False)) == (2, 8)


def test_an_account_is_clear_only_when_every_message_is_known_to_be_gone():
    account = Account(swept_at=0)
    for key in ("twice", "twice", "stray"):
        account.owe(key, 1)
    account.settle("twice", 1)
    assert not account.unnoted
    account.settle("twice", 1)
    account.disown("stray", arrived=True)
    account.forget({"twice"})
    assert not account.is_clear
    account.forget({"stray"})
    assert account.is_clear
    account.owe("unconfirmed", 1)
    account.disown("unconfirmed", arrived=False)
    account.forget({"unconfirmed"})
    assert not account.is_clear
