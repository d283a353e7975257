"""What only the shared layout does: packing, pages, and noticing what is hidden."""

import itertools
import secrets
import threading

import pytest
from celery import states

from kubemq_celery_backend import _shards
from kubemq_celery_backend._packs import SHARDS, first_gap, place_of
from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.messages import Message

pytestmark = pytest.mark.parametrize("layout", ["shared"])

ONE_TRY = {"retry_policy": {"max_retries": 0}}


@pytest.fixture
def ids(kubemq_prefix):
    """Take task IDs that all belong to shard 0."""
    stream = (f"t{n}" for n in itertools.count() if place_of(f"{kubemq_prefix}t{n}").shard == 0)
    return lambda count: list(itertools.islice(stream, count))


@pytest.fixture
def eager_packing(monkeypatch):
    """The write that brings an inbox to 8 entries packs it."""
    monkeypatch.setattr(_shards, "_PACK_AT", 8)
    monkeypatch.setattr(_shards, "_CHECK_ONE_IN", 1)


@pytest.fixture
def inbox(writer):
    return writer._settings.shared_channel("inbox", 0)


def store(backend, ids):
    for task_id in ids:
        backend.mark_as_done(task_id, task_id)
    return ids


def stored(app, ids):
    found = dict(app.backend.get_many(ids, max_iterations=1))
    return [found[task_id]["result"] for task_id in ids if task_id in found]


def test_the_stored_format_is_fixed(make_app, client, channels):
    assert place_of("celery-result-t") == (8, b"\xfdU\x92\xa5")
    make_app().backend.mark_as_done("t", 1)
    (channel,) = channels()
    (message,) = client.peek(channel)
    assert (message.metadata, message.tags["format"]) == ("final", "2")
    assert (
        make_app({"result_channel_prefix": "r-"}).backend._settings.shared_channel("inbox", 3)
        == "r-_inbox_3--2a6a8af10ded2553b606c387"
    )


@pytest.mark.usefixtures("eager_packing")
def test_results_outlast_packing_on_a_few_channels(app, writer, channels, client, inbox):
    ids = store(writer, [f"t{number}" for number in range(300)])
    assert stored(app, ids) == ids
    assert SHARDS < len(channels()) <= 2 * SHARDS + 1
    assert client.depths([inbox])[inbox].waiting < 8


@pytest.mark.usefixtures("eager_packing")
def test_the_rules_of_succession_hold_across_packs(make_app, writer, ids):
    done, forgotten, reused, busy = ids(4)
    for task_id in store(writer, [done, forgotten, reused]):
        store(writer, ids(8))
        writer.mark_as_failure(task_id, KeyError())
    writer.forget(forgotten)
    writer.forget(reused)
    store(writer, ids(8))
    writer.mark_as_done(reused, "again")
    for step in range(20):
        writer.store_result(busy, step, "PROGRESS")
    store(writer, ids(8))
    results = [make_app().AsyncResult(each).result for each in (done, forgotten, reused, busy)]
    assert results == [done, None, "again", 19]


@pytest.mark.usefixtures("eager_packing")
def test_packs_go_on_to_further_volumes(app, writer, ids, channels, monkeypatch):
    monkeypatch.setattr(_shards, "_VOLUME_SPAN", 20)
    written = store(writer, ids(70))
    assert stored(app, written) == written
    assert sum("volume" in name for name in channels()) == 3


@pytest.mark.usefixtures("eager_packing")
def test_large_results_and_large_packs_share_pages(app, writer, ids, channels):
    values = {task_id: secrets.token_hex(size) for size in (10_000, 200_000) for task_id in ids(24)}
    for task_id, value in values.items():
        writer.mark_as_done(task_id, value)
    assert stored(app, list(values)) == list(values.values())
    assert sum("page" in name for name in channels()) == 2


@pytest.mark.usefixtures("eager_packing")
def test_a_reader_finds_each_write_while_others_pack(make_app, ids, together):
    def write_and_read(mine):
        writer, reader = make_app().backend, make_app().backend
        return [reader.get_result(*store(writer, [task_id])) for task_id in mine]

    shares = [ids(30) for _ in range(4)]
    assert together(write_and_read, shares) == shares


def test_a_reader_packs_an_inbox_that_a_peek_cannot_show(app, writer, ids, client, inbox):
    first, last = ids(2)
    writer.mark_as_started(first)
    client.send_batch(client.peek(inbox) * 1100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_shards, "_PACK_AT", 10_000)
        writer.mark_as_done(last, 1)
    assert [app.AsyncResult(each).state for each in (first, last)] == ["STARTED", "SUCCESS"]


@pytest.mark.usefixtures("eager_packing")
@pytest.mark.parametrize("carried_out", [False, True])
def test_nothing_is_lost_wherever_a_packer_dies(
    make_app, relay, kubemq_prefix, monkeypatch, carried_out
):
    monkeypatch.setattr(_shards, "_PACKING_LEASE", 0.2)
    for fatal in itertools.count(1):
        prefix = f"{kubemq_prefix}{fatal}-"
        options = {"result_channel_prefix": prefix, **ONE_TRY}
        names = (f"t{n}" for n in itertools.count() if place_of(f"{prefix}t{n}").shard == 0)
        ids, app, calls = list(itertools.islice(names, 8)), make_app(options), []
        store(app.backend, ids[:7])

        def die(name, request, forward, calls=calls, fatal=fatal):
            if calls or name == "event":  # Packing follows the notice.
                calls.append(name)
            if len(calls) <= fatal:
                return forward()
            if carried_out and len(calls) == fatal + 1:
                forward()
            raise relay.Cut

        relay.on_call = die
        store(make_app(options, url=relay.url).backend, ids[7:])
        assert stored(app, ids) == ids, calls
        if len(calls) <= fatal:
            break
    assert "take" in calls


@pytest.mark.usefixtures("eager_packing")
def test_a_packer_that_stalls_past_its_lease_loses_nothing(
    app, make_app, writer, ids, relay, stall_removal, pool, monkeypatch, client, inbox
):
    monkeypatch.setattr(_shards, "_PACKING_LEASE", 0.2)
    written = store(writer, ids(7))
    stall = stall_removal("inbox")
    stalled = pool.submit(store, make_app(url=relay.url).backend, ids(1))
    assert stall.reached.wait(30)
    while client.depths([inbox])[inbox].waiting:
        written += store(writer, ids(1))
    written += store(writer, ids(5))
    stall.resume.set()
    while not stalled.done():
        assert stored(app, written) == written
    assert client.depths([inbox])[inbox].waiting == 0
    assert stored(app, written + stalled.result()) == written + stalled.result()


def test_a_write_that_is_stored_twice_does_not_undo_a_forget(app, writer, ids, client, inbox):
    (task_id,) = store(writer, ids(1))
    (copy,) = client.peek(inbox)
    writer.forget(task_id)
    client.send(copy)
    assert app.AsyncResult(task_id).state == states.PENDING


def test_a_hidden_result_is_an_error_and_never_pending(make_app, writer, ids, client, inbox):
    (task_id,) = store(writer, ids(1))
    result = make_app({"connection_timeout": 0.5}).AsyncResult(task_id)
    with client.downstream() as stream:
        held = stream.get(inbox)
        with pytest.raises(ConnectionFailed, match=r"holds 1 messages.*shows 0.*kubemq repair"):
            result.ready()
        stream.release(held)
        stream.confirm(held)
    assert result.get(timeout=30) == task_id


def test_entries_that_the_server_has_dropped_are_reported_once(
    make_app, writer, ids, client, inbox, caplog, monkeypatch
):
    monkeypatch.setattr(_shards, "_LONGEST_GAP", 0.2)
    written = store(writer, ids(3))
    client.take(inbox, 2)
    assert [stored(make_app(), written) for _ in range(2)] == [written[2:]] * 2
    assert caplog.text.count("Entries 1 to 2") == 1


@pytest.mark.usefixtures("eager_packing")
@pytest.mark.kubemq(only="fake", retention_seconds=60)
def test_packing_does_not_prolong_retention(app, writer, ids, kubemq_broker):
    old = store(writer, ids(4))
    kubemq_broker.advance(40)
    new = store(writer, ids(6))
    kubemq_broker.advance(40)
    assert stored(app, old + new) == new


@pytest.mark.usefixtures("eager_packing")
def test_every_confirmed_write_survives_a_kill(app, make_app, ids, restart, pool, kubemq_broker):
    confirmed, restarted = [], threading.Event()

    def keep_writing():
        writer = make_app().backend
        while not restarted.is_set():
            confirmed.extend(store(writer, ids(1)))

    writing = pool.submit(keep_writing)
    kubemq_broker.wait_for(lambda: len(confirmed) > 50, 60)
    restart(kill=True)
    restarted.set()
    writing.result(60)
    assert stored(app, confirmed) == confirmed


@pytest.mark.usefixtures("eager_packing")
def test_a_newer_format_is_refused_to_its_own_readers_and_outlasts_packing(
    app, writer, ids, client, inbox, kubemq_prefix
):
    (newer,) = ids(1)
    client.send(Message(inbox, b"{}", {"format": "3", "key": kubemq_prefix + newer}, "final"))
    for count in (1, 6):
        others = store(writer, ids(count))
        assert stored(app, others) == others
        with pytest.raises(KubeMQError, match=r"newer format.*Upgrade"):
            app.AsyncResult(newer).get(timeout=10)
    assert client.depths([inbox])[inbox].waiting == 0


def test_entries_that_a_newer_version_has_packed_are_never_pending(app, writer, ids, client, inbox):
    (task_id,) = store(writer, ids(1))
    client.send(Message(writer._settings.shared_channel("volume", 0, 0), b"?", {"format": "3"}))
    assert stored(app, [task_id]) == [task_id]
    client.take(inbox)
    with pytest.raises(KubeMQError, match=r"newer format.*Upgrade"):
        app.AsyncResult(task_id).get(timeout=10)


def test_the_first_gap_is_found(layout):
    assert first_gap([(1, 4), (3, 9)], 2, 9) is None
    assert first_gap([(7, 20), (1, 4)], 2, 9) == (5, 6)
    assert first_gap([(1, 4), (15, 20)], 2, 9) == (5, 9)
    assert first_gap([], 2, 9) == (2, 9)
