"""Routing, priority levels, the delay ladder and batch sizing, which need no server."""

import random

import pytest

from kubemq_celery._backlog import Backlog
from kubemq_celery._book import Book
from kubemq_celery._ladder import Ladder
from kubemq_celery._layout import RUNGS, TOP_LEVEL
from kubemq_celery._routing import Binding, QueueSpec, matches
from kubemq_celery_common.messages import Depth, Message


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
        assert 0 <= round(due - now) <= min(cap, 12)


def messages(first, count, size=10):
    return [Message("queue", b"x" * size, sequence=first + n) for n in range(count)]


def test_a_sole_reader_asks_for_exactly_what_is_left():
    backlog = Backlog()
    assert backlog.batch_size(0) == 1
    backlog.surveyed(Depth(waiting=10, last_sequence=10), 0, 0)
    backlog.took(messages(1, 3), 0, 0)
    assert backlog.batch_size(0) == 7
    assert backlog.batch_size(5) == 1


def test_a_reader_asks_for_less_once_others_take_messages_or_bodies_are_large():
    backlog = Backlog()
    backlog.surveyed(Depth(waiting=100, last_sequence=100), 0, 0)
    backlog.took(messages(1, 1), 0, 0)
    backlog.took(messages(60, 1), 0, 0)
    assert backlog.batch_size(0) == 13
    backlog.took(messages(61, 1, size=3 * 2**20), 0, 0)
    assert backlog.batch_size(0) == 2


def test_readers_keep_further_apart_while_messages_are_passed_over():
    backlog = Backlog()
    backlog.took(messages(500, 1), 0, 0)
    spacings = []
    for waiting in (510, 700, 700, 510, 510, 510):
        backlog.surveyed(Depth(waiting, last_sequence=1000), 0, 0)
        spacings.append(backlog.spacing)
    assert spacings[0] == spacings[-1] == 0 < spacings[1] < spacings[2]


@pytest.mark.parametrize(
    ("passed_over", "gets_older", "quiet_at"),
    [
        pytest.param([26, 88, 90], False, [88], id="a starved Get"),
        pytest.param([26, 88, 150], True, [], id="they are being delivered"),
        pytest.param([60, 70, 80, 80], False, [], id="too slow to matter"),
        pytest.param([50, 300], False, [300], id="noticed late"),
        pytest.param([500, 1000, 1500, 2000], False, [500, 1000], id="Gets always overlap"),
    ],
)
def test_readers_keep_quiet_while_a_get_seems_starved(passed_over, gets_older, quiet_at):
    backlog, quiet = Backlog(), []
    for step, count in enumerate(passed_over):
        seen = 1000 + 200 * step
        backlog.took(messages(seen, 1), 0, 0)
        if gets_older:
            backlog.took(messages(seen - 50, 1), 0, 0)
        backlog.surveyed(Depth(5000 - seen + count, last_sequence=5000), 0, 0)
        if backlog.quiet:
            assert backlog.quiet > 0.2
            quiet.append(count)
    assert quiet == quiet_at


def test_one_slow_survey_does_not_put_off_the_next_but_many_do():
    backlog, due = Backlog(), []
    backlog.took(messages(1, 1), 0, 0)
    backlog.took(messages(60, 1), 0, 0)
    for now, seconds in enumerate([0.002, 0.03, 0.03, 0.03, 0.03]):
        backlog.surveyed(Depth(waiting=900, last_sequence=960), now - seconds, now)
        due.append(backlog.wants_survey(now + 0.2))
    assert due == [True, True, True, False, False]


def test_readers_stay_away_for_different_times_after_an_offer():
    pauses = set()
    for _ in range(5):
        backlog = Backlog()
        backlog.took(messages(100, 1), 0, 0.1)
        assert backlog.quiet == 0
        backlog.took(messages(50, 1), 0.1, 0.2)
        pauses.add(backlog.quiet)
        backlog.took(messages(51, 1), 0.3, 0.3)
        assert backlog.quiet == 0
    assert len(pauses) == 5
    assert 0 < min(pauses) < max(pauses) < 0.1


def test_a_reader_makes_way_for_a_short_get_but_not_for_each_spare_filler():
    backlog, made_way = Backlog(), []
    for now in (1.0, 1.15, 1.16, 1.17, 2.0):
        backlog.took([], now, now)
        backlog.met_filler(now)
        made_way.append(backlog.quiet > 0.1)
    assert made_way == [True, False, False, False, True]


def test_messages_that_were_given_back_do_not_look_like_another_reader():
    backlog = Backlog()
    backlog.surveyed(Depth(waiting=100, last_sequence=100), 0, 0)
    backlog.took(messages(1, 48), 0, 0)
    backlog.gave_back(messages(9, 40))
    backlog.took(messages(9, 8), 0, 0)
    assert (backlog.is_shared(0), backlog.batch_size(0)) == (False, 84)


def test_holding_is_tried_ever_less_often_while_it_is_in_vain():
    book, tried = Book("journal"), []
    for batch in range(300):
        if book.time_to_hold(messages(1, 8)):
            tried.append(batch)
            book.held(in_vain=True)
    assert tried == [0, 2, 6, 14, 30, 62, 126, 191, 256]
    book.held(in_vain=False)
    assert book.time_to_hold(messages(1, 8))


def test_large_bodies_are_held_longer_but_never_for_long():
    small, large, huge = (
        Book("journal").time_to_hold(messages(1, 4, size=size)) for size in (900, 2**20, 2**24)
    )
    assert 0 < small < 0.01 < 0.1 < large < huge < 0.25
