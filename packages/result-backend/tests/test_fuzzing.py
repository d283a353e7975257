"""Damaged copies of real messages, on each kind of channel that the backend reads.

A damaged message may spoil the task or the chord that it names, and nothing else.
"""

import asyncio
import itertools
import json
import random
import zlib
from dataclasses import replace

import pytest
from celery import states
from celery.exceptions import CeleryError
from kombu.exceptions import DecodeError

from kubemq_celery_backend import _asyncio, aget
from kubemq_celery_backend._format.entries import Entry, Kind, Slot
from kubemq_celery_backend._format.notices import Notice, events_of
from kubemq_celery_backend._format.packs import Listing, beside, gaps, pack, unpack
from kubemq_celery_backend._store import claims
from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Message

TEXTS = ["", "0", "-1", "3", "1e999", "nan", "٢", "9" * 5000, "a/b", "\0", "final", "claim"]
VALUES = [None, True, -1, 10**400, 1.5, float("nan"), "", "\ud800", [], [[]], {}, {"a": None}]
#: What the reader of a damaged result may get.
CLEAR_ERRORS = (KubeMQError, DecodeError, CeleryError)


@pytest.fixture
def chance():
    return random.Random(20)


@pytest.fixture(autouse=True)
def patient_reads(monkeypatch):
    """A timeout of 0 then means one whole read, however slow the machine is."""
    monkeypatch.setattr(_asyncio, "_LAST_READ", 120)


def damage_value(chance, value):
    """Replace or remove one part of a JSON value."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.1:
        return chance.choice(VALUES)
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.2:
        del value[place]
    else:
        value[place] = damage_value(chance, value[place])
    return value


def damage_bytes(chance, body):
    first, newline, rest = body.partition(b"\n")
    if first[:1] in (b"{", b"[") and chance.random() < 0.7:
        return json.dumps(damage_value(chance, json.loads(first))).encode() + newline + rest
    cut = chance.randrange(len(body) + 1)
    spliced = body[:cut] + chance.randbytes(3) + body[cut + 3 :]
    return chance.choice([body[:cut], spliced, spliced, chance.randbytes(20), b"[" * 5000])


def damage(chance, message):
    copy = replace(message, tags=dict(message.tags), id="")
    part = chance.choice(["body", "body", "body", "tag", "tag", "metadata"])
    if part == "body":
        copy.body = damage_bytes(chance, copy.body)
    elif part == "metadata":
        copy.metadata = chance.choice(TEXTS)
    else:
        name = chance.choice([*sorted(copy.tags), "lifetime", "binder", "stamp"])
        copy.tags[name] = chance.choice(TEXTS)
    if not (copy.body or copy.metadata):
        copy.body = b"?"  # The server refuses a message with neither.
    return copy


def state(backend, task_id):
    meta = backend._get_result_meta(KeyError("broken"), states.FAILURE, "Traceback", None)
    meta.update(result=backend.prepare_exception(meta["result"]), children=[[["c", None], None]])
    return backend.encode({**meta, "task_id": task_id}).encode()


def outcomes(app, ids):
    """Return each task's state or the class of its error, from reads that are made as one."""

    async def outcome(task_id):
        result = app.AsyncResult(task_id)
        try:
            await aget(result, timeout=0, propagate=False)
        except CLEAR_ERRORS as error:
            return type(error)
        return result.state

    async def gather():
        return await asyncio.gather(*map(outcome, ids))

    return asyncio.run(gather())


@pytest.mark.usefixtures("eager_packing")
def test_damaged_results_in_an_inbox_before_and_after_packing(
    make_app, writer, client, kubemq_prefix, chance, ids, shard_channel, store
):
    damaged, sound = ids(200), store(writer, ids(1))
    entries = (Entry(kubemq_prefix + t, Kind.VALUE, state(writer, t), 60) for t in damaged)
    client.send_batch(damage(chance, each.to_message(shard_channel("inbox"))) for each in entries)
    for more in (0, 8):
        sound += store(writer, ids(more))
        found = outcomes(make_app(), damaged + sound)
        assert found[len(damaged) :] == [states.SUCCESS] * len(sound)
        assert {states.FAILURE, DecodeError} <= set(found)


@pytest.mark.usefixtures("eager_packing")
def test_noise_on_the_index_the_binders_and_the_directory(
    make_app, writer, client, channels, chance, ids, store, stored
):
    written = store(writer, ids(16))
    for name in channels():
        for label in ("celery-index/1", "celery-body/1", "celery-directory/1", "other"):
            for body in (chance.randbytes(20), b"[" * 5000, b"[[1]]", b"null"):
                if any(role in name for role in ("_index_", "_directory_", "_inbox_")):
                    client.send(Message(name, body, metadata=label))
    written += store(writer, ids(16))
    assert stored(make_app(), written) == written


def test_a_damaged_pack_gives_entries_or_nothing(chance):
    messages = [Entry(f"k{n}", Kind.FINAL, b"body", 60).to_message("c") for n in range(3)]
    _, body = pack([replace(each, timestamp=1.0) for each in messages])
    rows = zlib.decompress(body)
    assert list(unpack(body, "c")) == ["k0", "k1", "k2"]
    for _ in range(500):
        for damaged in (damage_bytes(chance, body), zlib.compress(damage_bytes(chance, rows))):
            entries = itertools.chain(*unpack(damaged, "c").values())
            assert all(isinstance(each.body, bytes) and each.timestamp >= -1 for each in entries)


def test_gaps_are_the_numbers_that_no_span_covers(chance):
    for _ in range(300):
        starts = [chance.randrange(30) for _ in range(chance.randint(1, 5))]
        spans, start = [(each, each + chance.randrange(6)) for each in starts], chance.randrange(9)
        covered = {number for first, last in spans for number in range(first, last + 1)}
        missing = [n for first, last in gaps(spans, start) for n in range(first, last + 1)]
        assert missing == [n for n in range(start, max(covered)) if n not in covered]


def test_every_number_is_found_whichever_of_a_pack_s_messages_were_removed(chance):
    for _ in range(300):
        listings = [Listing(n, n + 4, 2.0, Slot("p", n, str(n)), 0, 0.0, b"") for n in (1, 6)]
        left = [number for number in range(6, 11) if chance.random() < 0.7] + [11, 12]
        inbox = [Message("c", b"", sequence=number, timestamp=1.0) for number in left]
        assert beside(listings, inbox) == (listings[: 1 if len(left) == 7 else 2], [])


def test_damaged_notices(make_app, writer, client, kubemq_prefix, start_waiting, chance):
    app, channel = make_app({"peek_timeout": 3600}), writer._settings.notice_channel
    waiter = start_waiting(app.AsyncResult("t").get)
    other = Notice(f"{kubemq_prefix}other", "1", False, state(writer, "other"))
    unreadable = Notice(f"{kubemq_prefix}t", "1", True, b'{"status": []}')
    for event in [*events_of(channel, [other, unreadable] * 2)] * 150:
        client.publish(damage(chance, event))
    writer.mark_as_done("t", 1)
    assert waiter.result(30) == 1


def test_damaged_chords(app, client, relay, make_app, report, bodies, chance, monkeypatch):
    # A damaged message can pass for the claim of a process that died, which others wait for.
    monkeypatch.setattr(claims, "SECONDS", 1.0)
    sent = []

    def note(name, request, forward):
        if name == "send" and "note" in request.Tags:
            sent.append(
                Message(request.Channel, request.Body, dict(request.Tags), request.Metadata)
            )
        return forward()

    relay.on_call = note
    spied_on = make_app(url=relay.url)
    for group in map(str, range(12)):
        sent.clear()
        spied_on.backend.apply_chord((group, [app.AsyncResult("m")]), None)
        spied_on.backend.set_chord_size(group, 2)
        spied_on.backend.add_to_chord(group, None)
        report(spied_on, 0, 0, group)
        for message in chance.choices(sent, k=4):
            client.send(damage(chance, message))
        report(app, 1, 1, group)
        report(app, 2, 2, group)
    assert [0, 1, 2] in bodies
    app.backend.apply_chord(("sound", []), None)
    app.backend.set_chord_size("sound", 1)
    report(app, 0, "sound", "sound")
    assert bodies[-1] == ["sound"]


@pytest.mark.kubemq(only="fake")
@pytest.mark.parametrize("lifetime", [0, float("nan"), 1e9])
def test_no_claim_holds_a_chord_for_good(app, report, bodies, lifetime, kubemq_broker):
    key = app.backend._settings.chord_key("g")
    app.backend._process.values.log.append(Entry(key, Kind.CLAIM, lifetime=lifetime, note="other"))
    kubemq_broker.advance(60)
    app.backend.apply_chord(("g", []), None)
    app.backend.set_chord_size("g", 1)
    report(app, 0, 0)
    assert bodies == [[0]]
