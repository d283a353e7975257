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

from kubemq_celery_backend import _asyncio, _chord, _shards, _value_channel, aget
from kubemq_celery_backend._entries import Entry, Kind
from kubemq_celery_backend._notices import Notice, events_of, lone_event
from kubemq_celery_backend._packs import Pack, place_of
from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Message

pytestmark = pytest.mark.filterwarnings("ignore:.*did not write")

PER_TASK = pytest.mark.parametrize("layout", ["per-task"])
SHARED = pytest.mark.parametrize("layout", ["shared"])

TEXTS = ["", "0", "-1", "3", "1e999", "nan", "٢", "9" * 5000, "a/b", "\0", "final", "newer"]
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
        name = chance.choice([*sorted(copy.tags), "lifetime", "page", "place"])
        copy.tags[name] = chance.choice(TEXTS)
    if not (copy.body or copy.metadata):
        copy.body = b"?"  # The server refuses a message with neither.
    return copy


def state(backend, task_id):
    meta = backend._get_result_meta(KeyError("broken"), states.FAILURE, "Traceback", None)
    meta.update(result=backend.prepare_exception(meta["result"]), children=[[["c", None], None]])
    return backend.encode({**meta, "task_id": task_id}).encode()


def on_shard_zero(prefix, count):
    names = (f"t{n}" for n in itertools.count() if place_of(f"{prefix}t{n}").shard == 0)
    return list(itertools.islice(names, count))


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


def assert_only_damaged_results_suffer(app, damaged, sound):
    found = outcomes(app, damaged + sound)
    assert found[len(damaged) :] == [states.SUCCESS] * len(sound)
    assert {states.FAILURE, DecodeError} <= set(found)


@PER_TASK
def test_damaged_results_on_their_own_channels(app, writer, client, kubemq_prefix, chance):
    damaged = [f"d{number}" for number in range(120)]
    for task_id in damaged:
        entry = Entry(Kind.VALUE, state(writer, task_id), 60)
        client.send(damage(chance, entry.to_message(kubemq_prefix + task_id)))
    for task_id in "abcde":
        writer.mark_as_done(task_id, 1)
    assert_only_damaged_results_suffer(app, damaged, list("abcde"))


@SHARED
def test_damaged_results_in_an_inbox_before_and_after_packing(
    make_app, writer, client, kubemq_prefix, chance
):
    *damaged, before, after = on_shard_zero(kubemq_prefix, 302)
    inbox = writer._settings.shared_channel("inbox", 0)
    writer.mark_as_done(before, 1)
    entries = (Entry(Kind.VALUE, state(writer, t), 60, key=kubemq_prefix + t) for t in damaged)
    client.send_batch(damage(chance, each.to_message(inbox)) for each in entries)
    assert_only_damaged_results_suffer(make_app(), damaged, [before])
    assert writer._store.shards._pack(0)
    writer.mark_as_done(after, 1)
    assert_only_damaged_results_suffer(make_app(), damaged, [before, after])


@SHARED
def test_damaged_packs_and_pages(app, writer, client, channels, kubemq_prefix, chance, monkeypatch):
    monkeypatch.setattr(_shards, "_PACK_AT", 8)
    monkeypatch.setattr(_shards, "_CHECK_ONE_IN", 1)
    *sound, victim = on_shard_zero(kubemq_prefix, 10)
    for task_id in sound:
        writer.mark_as_done(task_id, "x" * 40_000)
    (page,) = (name for name in channels() if "page" in name)
    client.send_batch(damage(chance, each) for each in client.peek(page) * 20)
    volume = writer._settings.shared_channel("volume", 0, 0)
    # With the fingerprints of the sound results, their readers open each of these.
    fingerprints = Pack.from_message(*client.peek(volume)).fingerprints
    entry = Entry(Kind.VALUE, state(writer, victim), 60, sequence=3, key=kubemq_prefix + victim)
    pack = Pack.of([entry])._replace(fingerprints=fingerprints)
    rows = zlib.decompress(pack.contents)
    for _ in range(100):
        inside = pack._replace(contents=zlib.compress(damage_bytes(chance, rows)))
        client.send_batch([inside.to_message(volume), damage(chance, pack.to_message(volume))])
    assert [app.AsyncResult(each).result for each in sound] == ["x" * 40_000] * 9


@SHARED
def test_damaged_notices(make_app, writer, client, kubemq_prefix, start_waiting, chance):
    app, subject = make_app({"peek_timeout": 3600}), writer._settings.notice_channel
    waiter = start_waiting(app.AsyncResult("t").get)
    other = Notice(f"{kubemq_prefix}other", "1", state(writer, "other"), checked=False)
    unreadable = Notice(f"{kubemq_prefix}t", "1", b'{"status": []}', checked=True)
    events = [*events_of(subject, [other, unreadable] * 2)]
    events += [lone_event(subject, each) for each in (other, unreadable)]
    for event in events * 60:
        client.publish(damage(chance, event))
    writer.mark_as_done("t", 1)
    assert waiter.result(30) == 1


def test_damaged_chords(app, client, relay, make_app, report, bodies, chance, monkeypatch, layout):
    # A damaged message can pass for that of a process that died, which others wait for.
    monkeypatch.setattr(_value_channel, "_TURN", 0.02)
    monkeypatch.setattr(_value_channel, "_WRITER_DOUBT", 0.02)
    monkeypatch.setattr(_chord, "LEASE", 0.2)
    sent = []

    def note(name, request, forward):
        if name == "send":
            tags = dict(request.Tags)
            sent.append(Message(request.Channel, request.Body, tags, request.Metadata))
        return forward()

    relay.on_call = note
    spied_on = make_app(url=relay.url)
    for group in map(str, range(12 if layout == "shared" else 5)):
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


@PER_TASK
@pytest.mark.parametrize("lifetime", ["0", "nan", "1e9"])
def test_no_message_locks_a_chord_for_good(app, client, report, bodies, lifetime):
    gate = app.backend._settings.group_channel("g", "chord-gate")
    client.send(Message(gate, b"holder", {"format": "1", "lifetime": lifetime}, "final"))
    app.backend.apply_chord(("g", []), None)
    app.backend.set_chord_size("g", 1)
    report(app, 0, 0)
    assert bodies == [[0]]
