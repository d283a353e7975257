"""A server that is killed during a read, which leaves a dead reader on that channel."""

import threading
from concurrent import futures
from types import SimpleNamespace

import pytest
from celery import states

from kubemq_celery_backend._format.packs import place_of
from kubemq_celery_backend._store import claims, directory, log, salvage
from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.reading import pad

pytestmark = [
    pytest.mark.parametrize("layout", ["shared"]),
    pytest.mark.usefixtures("eager_packing"),
]

#: A real server's dead take lets go after two minutes, which only the fake can shorten.
QUICK_TAKES = pytest.mark.kubemq(only="fake", dead_take_seconds=1)
KINDS = pytest.mark.parametrize(
    "kind",
    [
        "peek",
        pytest.param("take", marks=QUICK_TAKES, id="quick take"),
        pytest.param("take", marks=pytest.mark.slow),
    ],
)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, request):
    monkeypatch.setattr(directory, "LEASE", 0.3)
    monkeypatch.setattr(log, "GRACE", 0.2)
    monkeypatch.setattr(claims, "SECONDS", 2.0)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(salvage, "PERIOD", 2.25)
    yield
    for thread in threading.enumerate():
        if thread.name == "kubemq-salvage":
            thread.join(300)


@pytest.fixture
def crash(client, restart, pool):
    """Kill the server during a read of a channel. A take is made only of an empty one."""

    def crash(channel, kind):
        for _ in range(10):
            reading = pool.submit(getattr(client, kind), channel, 40)
            # A real server writes a reader to disk along with a message.
            for _ in range(3):
                client.send(pad(channel))
                futures.wait([reading], 0.05)
            if not reading.done():
                restart(kill=True)
                reading.exception(30)
                return
        pytest.fail("no read stayed open for long enough")

    return crash


@pytest.fixture
def eventually_stored(make_app, stored):
    """Return what a new process reads, if it is given time to sit out a salvage."""
    return lambda ids: stored(make_app({"connection_timeout": 400}), ids)


@KINDS
def test_results_that_a_dead_reader_hides_come_back_by_themselves(
    make_app, writer, ids, shard_channel, crash, kind, store, eventually_stored, channels
):
    written = store(writer, ids(8))
    crash(shard_channel("inbox"), kind)
    written += store(writer, ids(5))
    writer.store_result(busy := ids(1)[0], "half", "PROGRESS")
    assert eventually_stored([*written, busy, *ids(1)]) == [*written, "half"]
    assert shard_channel("inbox", 1) in channels()
    written += store(writer, ids(20))
    assert eventually_stored(written) == written


def test_a_packer_that_is_the_first_to_meet_a_dead_reader_loses_nothing(
    writer, ids, shard_channel, crash, store, eventually_stored
):
    written = store(writer, ids(13))
    crash(shard_channel("inbox"), "peek")
    written += store(writer, ids(20))
    assert eventually_stored(written) == written


@pytest.mark.parametrize("role", ["index", "turns", "binder", "directory"])
def test_a_dead_reader_on_any_other_channel_hides_nothing_for_long(
    make_app, writer, ids, channels, crash, role, store, eventually_stored
):
    written = store(writer, ids(20))
    crash(next(name for name in channels() if f"_log_{role}_" in name), "peek")
    assert eventually_stored(written) == written
    written += store(make_app().backend, ids(20))
    assert eventually_stored(written) == written


def test_a_salvage_is_whole_though_slow_peeks_make_a_dead_index_look_sound(
    make_app, writer, ids, shard_channel, crash, store, eventually_stored, monkeypatch
):
    written = store(writer, ids(36))
    crash(shard_channel("index"), "peek")
    monkeypatch.setattr(salvage, "Channel", lambda *_, **__: SimpleNamespace(steady_head=bool))
    assert eventually_stored(written) == written


@pytest.mark.parametrize("at", [0, -1])
def test_a_salvage_that_has_missed_every_offer_of_a_listing_waits_for_more(
    writer, client, ids, shard_channel, hide_packs, crash, store, eventually_stored, monkeypatch, at
):
    written = store(writer, ids(20))
    unseen, drain = hide_packs([at]), salvage._drain
    crash(shard_channel("index"), "peek")

    def drain_and_show_the_rest(*arguments):
        drain(*arguments)
        while unseen:
            client.send(unseen.pop())

    monkeypatch.setattr(salvage, "_drain", drain_and_show_the_rest)
    assert eventually_stored(written) == written


def test_a_hidden_result_is_never_pending_and_new_ones_are_found_meanwhile(
    app, make_app, writer, ids, shard_channel, crash, store, monkeypatch
):
    (old,) = store(writer, ids(1))
    crash(shard_channel("inbox"), "peek")
    with monkeypatch.context() as patch:
        patch.setattr(log, "PAD_SECONDS", 600)  # So the salvage does not begin.
        reader = make_app({"connection_timeout": 1})
        with pytest.raises(ConnectionFailed, match="being recovered"):
            for _ in range(3):
                assert reader.backend.get_task_meta(old, cache=False)["status"] == states.SUCCESS
        (new,) = store(reader.backend, ids(1))
        assert reader.AsyncResult(new).result == new
        writer.mark_as_failure(old, KeyError("a second delivery"))
    assert app.AsyncResult(old).get(timeout=60) == old


@pytest.mark.parametrize(
    ("role", "kind"), [("inbox", "peek"), pytest.param("counter", "take", marks=QUICK_TAKES)]
)
def test_a_chord_fires_once_across_a_crash(app, shard_channel, crash, report, bodies, role, kind):
    groups = (f"g{number}-" for number in range(1000))
    group = next(e for e in groups if place_of(app.backend._settings.chord_key(e)).shard == 0)
    app.backend.apply_chord((group, []), None)
    app.backend.set_chord_size(group, 12)
    for number in range(12):
        if number == 5:
            crash(shard_channel(role), kind)
        report(app, number, number, group)
    assert bodies == [list(range(12))]


@pytest.mark.parametrize(
    "server", [pytest.param("fake", marks=QUICK_TAKES), pytest.param("any", marks=pytest.mark.slow)]
)
def test_every_confirmed_write_survives_a_kill(
    make_app, ids, restart, pool, kubemq_broker, store, eventually_stored, server
):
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
    assert eventually_stored(confirmed) == confirmed
