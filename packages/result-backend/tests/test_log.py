"""The shared log: packing, binders, and what it does about missing or foreign messages."""

import itertools
import random
import secrets
import time

import pytest
from celery import states
from kubemq.grpc import kubemq_pb2 as pb

from kubemq_celery_backend._format.packs import SHARDS, place_of
from kubemq_celery_backend._store import binders, turn
from kubemq_celery_backend._store.channel import PAD_SECONDS, Channel
from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad, pad
from kubemq_celery_common.settings import Settings

pytestmark = [
    pytest.mark.parametrize("layout", ["shared"]),
    pytest.mark.usefixtures("eager_packing"),
]


@pytest.fixture
def inbox(shard_channel):
    return shard_channel("inbox")


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(turn, "BID_SECONDS", 1)


def test_the_stored_format_is_fixed(make_app, writer, client, ids, inbox, kubemq_prefix):
    assert place_of("celery-result-t") == (8, b"\xfdU\x92\xa5")
    (task_id,) = ids(1)
    writer.mark_as_done(task_id, 1)
    (message,) = client.peek(inbox)
    assert message.metadata == "celery-entry/1"
    assert message.tags == {"key": kubemq_prefix + task_id, "kind": "final", "lifetime": "86400.0"}
    settings = make_app({"result_channel_prefix": "r-"}).backend._settings
    assert settings.store_channel("inbox", 3, 0) == "r-_log_inbox_3_0--8355b9f0e5b8cbd2670aefe8"


def test_results_outlast_packing_on_a_few_channels(app, writer, channels, store, stored):
    ids = store(writer, [f"t{number}" for number in range(300)])
    assert stored(app, ids) == ids
    assert 3 * SHARDS < len(channels()) <= 4 * SHARDS + 1


@pytest.mark.kubemq(only="fake")
def test_packing_leaves_one_binder_a_short_index_and_nothing_else(
    app, writer, ids, store, stored, kubemq_broker
):
    written = store(writer, ids(8 * 30))
    assert stored(app, written) == written
    left = [each for each in kubemq_broker.waiting() if each.metadata != "kombu-filler/1"]
    assert sum("_binder_" in each.channel for each in left) == 30
    assert 0 < sum("_index_" in each.channel for each in left) == len(left) - 30 <= 12
    assert len({each.channel for each in left}) == 2


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_writes_reads_back_as_a_dictionary_would(make_app, ids, seed):
    chance, keys, model = random.Random(seed), ids(6), {}
    backends = [make_app().backend for _ in range(3)]
    for step in range(120):
        backend, key = chance.choice(backends), chance.choice(keys)
        value = [step, "x" * chance.choice([0, 0, 0, 20_000, 40_000])]
        match chance.choice(["read", "read", "forget", "PROGRESS", "PROGRESS", "SUCCESS"]):
            case "read":
                meta = backend.get_task_meta(key, cache=False)
                assert (meta["status"], meta["result"]) == model.get(key, ("PENDING", None))
            case "forget":
                backend.forget(key)
                model.pop(key, None)
            case state:
                backend.store_result(key, value, state)
                if model.get(key, [None])[0] != "SUCCESS":
                    model[key] = state, value


@pytest.mark.kubemq(max_number_of_messages=100)
def test_results_are_read_on_a_server_that_shows_100_messages(
    make_app, writer, ids, store, stored, client, inbox
):
    (first,) = store(writer, ids(1))
    client.send_batch(client.peek(inbox) * 350)
    written = [first, *store(writer, ids(5))]
    assert stored(make_app(), written) == written


@pytest.mark.parametrize(("size", "count"), [(50_000, 60), (1000, 600)])
def test_a_new_process_downloads_little_more_than_it_wants(
    make_app, writer, ids, relay, size, count
):
    values = {task_id: secrets.token_hex(size // 2) for task_id in ids(count)}
    for task_id, value in values.items():
        writer.mark_as_done(task_id, value)
    replies = []
    relay.on_call = lambda name, request, forward: replies.append(forward()) or replies[-1]
    for task_id in list(values)[count // 10 - 2 :: count // 5]:
        replies.clear()
        assert make_app(url=relay.url).AsyncResult(task_id).result == values[task_id]
        assert sum(map(len, replies)) < 2**20


@pytest.mark.kubemq(max_message_bytes=2**21)
def test_binders_grow_but_never_past_what_the_server_can_send(
    app, make_app, ids, stored, channels, monkeypatch
):
    monkeypatch.setattr(binders, "_BINDERS_OF_A_SIZE", 1)
    values = {task_id: task_id * (300_000 // len(task_id)) for task_id in ids(24)}
    for task_id, value in values.items():
        make_app().backend.mark_as_done(task_id, value)
    assert stored(app, list(values)) == list(values.values())
    assert sum("_binder_" in name for name in channels()) == 5


def test_a_reader_finds_each_write_while_others_pack(make_app, ids, together, store):
    def write_and_read(mine):
        writer, reader = make_app().backend, make_app().backend
        return [reader.get_result(*store(writer, [task_id])) for task_id in mine]

    shares = [ids(30) for _ in range(4)]
    assert together(write_and_read, shares) == shares


@pytest.mark.kubemq(profile="community")  # The other has no room in a peek for so many.
def test_a_reader_does_not_answer_many_pads_with_as_many_of_its_own(client, inbox):
    """Readers that run together would multiply them, until none could see the inbox's end."""
    client.send_batch([pad(inbox) for _ in range(90)])
    channel = Channel(client, inbox, expiring=False)
    assert channel.read().whole
    client.send_batch([pad(inbox) for _ in range(300)])
    before = len(channel._known) + 300
    assert channel.read().whole
    assert len(channel._known) - before <= 16


def test_a_read_whose_pads_expire_before_they_show_sends_new_ones(client, relay, inbox):
    client.send_batch([Message(inbox, b"lasts")] * 3)
    settings = Settings.read(relay.url, {"connection_timeout": 30})
    channel, delays = Channel(Client(settings), inbox, expiring=True), [PAD_SECONDS + 0.5]
    channel._patience = 60  # As after some late peeks.

    def delay_the_first_long_peek(name, request, forward):
        if name == "peek" and request.MaxNumberOfMessages > 1 and delays:
            time.sleep(delays.pop())
        return forward()

    relay.on_call = delay_the_first_long_peek
    assert [each.body for each in channel.read().messages if not is_pad(each)] == [b"lasts"] * 3


def test_readers_clear_away_their_own_pads(app, ids, client, inbox):
    assert {app.AsyncResult(each).state for each in ids(160)} == {states.PENDING}
    (head,) = client.peek(inbox)
    assert is_pad(head)
    assert head.sequence > 90


@pytest.mark.usefixtures("short_turns")
@pytest.mark.parametrize("carried_out", [False, True])
def test_nothing_is_lost_wherever_a_packer_dies(
    make_app, relay, kubemq_prefix, carried_out, store, stored
):
    survivors = []
    for fatal in itertools.count(2):
        prefix = f"{kubemq_prefix}{fatal}-"
        names = (f"t{n}" for n in itertools.count() if place_of(f"{prefix}t{n}").shard == 0)
        ids, calls = list(itertools.islice(names, 16)), []
        relay.on_call = lambda name, request, forward: forward()
        packer = make_app({"result_channel_prefix": prefix}, url=relay.url).backend
        store(packer, ids[:7])
        relay.fail_call(fatal, calls, carried_out=carried_out)
        store(packer, ids[7:8])
        survivors.append((make_app({"result_channel_prefix": prefix}), ids))
        assert stored(survivors[-1][0], ids) == ids[:8], calls
        if len(calls) < fatal:
            break
    assert calls.count("take") == 2
    for app, ids in survivors:
        store(app.backend, ids[8:])
        assert stored(app, ids) == ids


@pytest.mark.usefixtures("short_turns")
def test_a_packer_that_stalls_past_its_turn_loses_nothing(
    app, make_app, writer, ids, relay, stall_removal, pool, store, stored
):
    stall = stall_removal("inbox")
    stalled = pool.submit(store, make_app(url=relay.url).backend, written := ids(8))
    assert stall.reached.wait(30)
    written = written + store(writer, ids(8 + 5))
    stall.resume.set()
    stalled.result(30)
    assert stored(app, written) == written


def test_a_write_that_is_stored_twice_does_not_undo_a_forget(
    app, writer, ids, client, inbox, store
):
    (task_id,) = store(writer, ids(1))
    (copy,) = client.peek(inbox)
    writer.forget(task_id)
    client.send(copy)
    assert app.AsyncResult(task_id).state == states.PENDING


def test_entries_that_the_server_has_dropped_spoil_no_others(
    make_app, writer, ids, client, inbox, store, stored
):
    written = store(writer, ids(11))
    for _ in range(2):
        while is_pad(*client.take(inbox)):
            pass
    assert stored(make_app(), written) == written[:8] + written[10:]


def test_a_packer_does_not_list_an_entry_that_one_read_has_hidden_as_dropped(
    app, make_app, ids, relay, client, inbox, shard_channel, store, stored
):
    index, peeked = shard_channel("index"), set()

    def hide_the_second_until_the_index_is_read(name, request, forward):
        if name != "peek":
            return forward()
        peeked.add(request.Channel)
        reply = pb.ReceiveQueueMessagesResponse.FromString(forward())
        if request.Channel == inbox and index not in peeked:
            del reply.Messages[1:2]
        return reply.SerializeToString()

    relay.on_call = hide_the_second_until_the_index_is_read
    written = store(make_app(url=relay.url).backend, ids(8))
    assert index in peeked
    assert all(map(is_pad, client.peek(index, 100)))
    assert stored(app, written) == written


@pytest.mark.parametrize("packed_meanwhile", [0, 8])
@pytest.mark.parametrize("places", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_packs_that_a_steady_index_hides_for_a_while_are_not_taken_to_have_expired(
    make_app, writer, ids, client, relay, inbox, hide_packs, store, stored, places, packed_meanwhile
):
    written, peeks = store(writer, ids(24)), itertools.count(1)
    hidden = hide_packs(places)
    written += store(writer, ids(packed_meanwhile))

    def show_them_late(name, request, forward):
        is_at_head = name == "peek" and request.MaxNumberOfMessages == 1
        if is_at_head and request.Channel == inbox and next(peeks) == 6:
            client.send_batch(hidden)
        return forward()

    relay.on_call = show_them_late
    assert stored(make_app({"connection_timeout": 60}, url=relay.url), written) == written


def test_a_listing_that_the_server_has_dropped_is_reported_once(
    make_app, writer, ids, hide_packs, store, stored, caplog
):
    written, reader = store(writer, ids(16)), make_app({"connection_timeout": 60})
    hide_packs([0])
    for _ in range(2):
        assert stored(reader, written) == written[8:]
        written += store(writer, ids(8))
    assert caplog.text.count("has dropped results") == 1


def test_a_binder_that_the_server_has_dropped_is_reported_once(
    app, writer, ids, client, channels, store, stored, caplog, monkeypatch
):
    monkeypatch.setattr(binders, "PATIENCE", 0.1)
    monkeypatch.setattr(binders, "SEARCH_WAIT", 1)
    written = store(writer, ids(9))
    client.take(*(name for name in channels() if "_binder_" in name))
    assert [stored(app, written) for _ in range(2)] == [written[8:]] * 2
    assert caplog.text.count("has dropped results") == 1


@pytest.mark.kubemq(only="fake", retention_seconds=600)
def test_the_log_works_on_as_its_old_messages_go(
    make_app, ids, kubemq_broker, store, stored, caplog
):
    options = {"server_retention": 600}
    writer, rounds = make_app(options, result_expires=600).backend, []
    for _ in range(4):
        rounds.append(store(writer, ids(11)))
        kubemq_broker.advance(250)
        reader = make_app(options, result_expires=600)
        assert stored(reader, list(itertools.chain(*rounds))) == list(itertools.chain(*rounds[-2:]))
    assert "has dropped" not in caplog.text


def test_a_newer_format_is_refused_to_its_own_readers_and_outlasts_packing(
    app, writer, ids, client, inbox, kubemq_prefix, store, stored
):
    (newer,) = ids(1)
    client.send(Message(inbox, b"{}", {"key": kubemq_prefix + newer}, "celery-entry/2"))
    for count in (1, 7):
        others = store(writer, ids(count))
        assert stored(app, others) == others
        with pytest.raises(KubeMQError, match=r"newer format.*Upgrade"):
            app.AsyncResult(newer).get(timeout=10)
    assert is_pad(*client.peek(inbox))


def test_entries_that_a_newer_release_has_packed_are_never_pending(
    app, writer, ids, client, inbox, shard_channel, store
):
    (task_id,) = store(writer, ids(1))
    client.send(Message(shard_channel("index"), b"?", metadata="celery-index/2"))
    client.take(inbox)
    with pytest.raises(KubeMQError, match=r"newer format.*Upgrade"):
        app.AsyncResult(task_id).get(timeout=10)


def test_a_lone_peek_that_shows_another_message_than_the_oldest_misleads_nobody(
    make_app, writer, ids, relay, client, inbox, store, stored
):
    written, lies = store(writer, ids(3)), [True]

    def show_the_second(name, request, forward):
        reply = forward()
        if name == "peek" and request.Channel == inbox and lies and lies.pop():
            parsed = pb.ReceiveQueueMessagesResponse.FromString(reply)
            parsed.Messages[0].Attributes.Sequence = 2
            parsed.Messages[0].MessageID = client.peek(inbox, 2)[1].id
            return parsed.SerializeToString()
        return reply

    relay.on_call = show_the_second
    assert stored(make_app(url=relay.url), written) == written
    assert not lies
