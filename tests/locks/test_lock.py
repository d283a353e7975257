import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kubemq_celery_backend import LockLost, lock
from kubemq_celery_backend._format import tickets
from kubemq_celery_common import ConfigurationError, ConnectionFailed
from kubemq_celery_common.timings import timings
from tests.support.deployment import after, wait_until

from .tasks import start


def is_free(app, key="key"):
    try:
        with lock(app, key, timeout=0):
            return True
    except TimeoutError:
        return False


def test_any_string_is_a_key_of_its_own(deployment):
    app, keys = deployment.app, ["", " ", "a/b", "a.b", "*>\n\0", "ключ", "\ud800", "x" * 100_000]
    for key in keys:
        with lock(app, key) as grant:
            assert grant.held
            assert [each for each in keys if not is_free(app, each)] == [key]
        assert not grant.held


def test_a_waiter_times_out_and_leaves_the_queue(deployment):
    with lock(deployment.app, "key"):
        waited = after(0.3)
        with (
            pytest.raises(TimeoutError, match="'key' was not free"),
            lock(deployment.app, "key", 0.3),
        ):
            pass
        assert waited()
    assert is_free(deployment.app)


def test_an_error_in_the_block_releases_the_lock(deployment):
    with pytest.raises(KeyError), lock(deployment.app, "key"):
        raise KeyError
    assert is_free(deployment.app)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [((7,), TypeError, "must be a string"), (("k", -1), ValueError, "timeout must be")],
)
def test_bad_arguments_are_named(deployment, arguments, error, text):
    with pytest.raises(error, match=text), lock(deployment.app, *arguments):
        pass


def test_the_backends_server_is_used_and_else_the_brokers(deployment, dead_address):
    deployment.configure(result_backend_transport_options={})
    key = deployment.name("key")
    with lock(deployment.new_app(broker_url=f"kubemq://{dead_address}"), key):
        assert not is_free(deployment.new_app(result_backend="cache+memory://"), key)
        assert is_free(deployment.new_app(result_backend=f"{deployment.url}/other"), key)
    with pytest.raises(ConfigurationError, match="need a kubemq:// URL"):
        is_free(deployment.new_app(result_backend=None, broker_url="memory://"))


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_server_that_is_down_is_not_taken_for_a_holder(deployment, dead_address, timeout):
    app = deployment.new_app(result_backend=f"kubemq://{dead_address}")
    with pytest.raises(ConnectionFailed), lock(app, "key", timeout):
        pass


def test_of_those_who_try_once_together_one_gets_it(deployment):
    app = deployment.app

    def try_once(key):
        context = lock(app, key, timeout=0)
        try:
            return context.__enter__() and context
        except TimeoutError:
            return None

    with ThreadPoolExecutor(6) as pool:
        for key in "abc":
            (winner,) = filter(None, pool.map(try_once, [key] * 6))
            winner.__exit__(None, None, None)


def test_it_is_renewed_while_the_holder_lives_and_lapses_when_it_dies(deployment):
    timings.lock = 2
    holder = start(deployment, "hold(app, 'never')")
    (first,) = deployment.wait_for_count(1, "in")
    with pytest.raises(TimeoutError), lock(deployment.app, "key", 1.5 * timings.lock):
        pass
    holder.kill()
    with lock(deployment.app, "key", 60) as grant:
        assert grant.fence > first["key"]


def test_a_holder_that_cannot_reach_the_server_is_told(deployment, own_broker):
    timings.lock = 1
    with pytest.raises(LockLost, match="'key' lapsed"), lock(deployment.app, "key") as grant:
        own_broker.stop()
        wait_until(lambda: not grant.held)


def test_a_holder_is_told_when_only_the_servers_clock_has_moved_on(deployment, own_broker):
    if not hasattr(own_broker, "advance"):
        pytest.skip("only the fake's clock can jump")
    with pytest.raises(LockLost), lock(deployment.app, "key") as grant:
        own_broker.advance(60)
        wait_until(lambda: not grant.held)


def test_many_threads_take_turns(deployment):
    app, fences = deployment.app, []

    def take(_):
        with lock(app, "key") as grant:
            fences.append(grant.fence)
            time.sleep(0.002)
            return fences[-1] == grant.fence

    timings.shorten(1)
    with ThreadPoolExecutor(30) as pool:
        assert all(pool.map(take, range(90)))
    assert fences == sorted(set(fences))


def test_it_is_kept_through_a_restart_of_the_server(deployment, own_broker):
    timings.lock = 20
    with lock(deployment.app, "key") as grant:
        own_broker.restart()
        with pytest.raises(TimeoutError), lock(deployment.app, "key", 2):
            pass
    with lock(deployment.app, "key", 60) as later:
        assert later.fence > grant.fence


def test_a_forked_child_neither_holds_nor_releases_it(deployment):
    output = deployment.script("""
import os
from kubemq_celery_backend import lock
from tests.locks.test_lock import is_free
with lock(app, "key") as grant:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    print("parent" if child else "child", grant.held, is_free(app), flush=True)
if not child:
    os._exit(0)
""")
    assert {"child False False", "parent True False"} <= set(output.splitlines())


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_it_works_on_every_pool(deployment, pool):
    deployment.worker(pool=pool)
    for result in [deployment.send("locked", 0.05) for _ in range(4)]:
        result.get(60)
    spans = list(zip(deployment.entries("in"), deployment.entries("out"), strict=True))
    assert len(spans) == 4
    assert all(a[1]["at"] < b[0]["at"] for a, b in itertools.pairwise(spans))


def test_keys_get_no_channels(deployment, own_broker):
    for key in range(100):
        assert is_free(deployment.app, str(key))
    # An inbox for each of the 16 shards and the directory. A shard that packs has three more.
    assert len(own_broker.stored_channels()) <= 16 * 4 + 1


def test_a_reader_needs_only_the_recent_entries():
    """However the history is cut, the queue is the same."""
    for seed in range(100):
        rng, entries, numbers, now = random.Random(seed), [], {}, 1000.0
        for _ in range(60):
            now, who = now + rng.uniform(0.01, 3), str(len(entries) // 10 + rng.randrange(3))
            entry = tickets.claim("key", who, 10, numbers.get(who, 0))
            numbers.setdefault(who, int(now * 1e6))
            entries.append(type(entry)(entry.key, entry.kind, entry.body, 10, who, timestamp=now))
        recent = [each for each in entries if each.timestamp > now - tickets.LONGEST_LEASE]
        queue = tickets.standing(recent, now)
        assert queue == tickets.standing(entries, now)
        assert queue
        assert all(ticket.number == numbers[who] for who, ticket in queue.items())


@pytest.mark.parametrize(
    ("processes", "takes", "faults", "lease"),
    [
        (3, 40, ["kill", "suspend"], 2),
        pytest.param(
            8,
            1000,
            ["kill", "suspend", "restart", "kill", "suspend", "crash"] * 2,
            10,
            marks=[pytest.mark.slow, pytest.mark.timeout(1800)],
        ),
    ],
    ids=["quick", "full"],
)
def test_no_two_hold_it_through_faults(deployment, own_broker, processes, takes, faults, lease):
    timings.lock, folder = lease, deployment.folder
    call = f"take_turns(app, {str(folder)!r})"
    takers = [start(deployment, call) for _ in range(processes)]
    killed, suspended, waits = {}, set(), []

    def more_takes(count):
        return deployment.wait_for_count(len(deployment.entries("in")) + count, "in", 400)

    for number, fault in enumerate(faults, 1):
        more_takes(takes // len(faults))
        if fault == "crash":  # In the middle of the traffic, where it can leave dead readers.
            began = time.time()
            own_broker.restart(kill=True)
            waits.append((fault, more_takes(2)[-1]["at"] - began))
            continue
        lingered = len(deployment.entries("lingering"))
        (folder / "linger").touch()
        held = deployment.wait_for_count(lingered + 1, "lingering")[-1]
        holder = next(each for each in takers if each.popen.pid == held["pid"])
        began = time.time()
        if fault == "kill":
            holder.kill()
            killed[held["key"]] = time.time()
            takers[takers.index(holder)] = start(deployment, call)
        elif fault == "suspend":
            holder.signal(signal.SIGSTOP)
            suspended.add(held["key"])
            more_takes(1)
            holder.signal(signal.SIGCONT)
        else:
            own_broker.restart()
        (folder / f"go{held['key']}").touch()
        following = (e for e in more_takes(1) if e["key"] > held["key"])
        waits.append((f"{number} {fault}", next(following)["at"] - began))
    deployment.wait_for_count(takes, "in", 400)
    deployment.wait_for(lambda: suspended <= set(deployment.ran("told")))
    assert all(each.alive for each in takers), deployment.logs()

    grants = deployment.entries("in")
    left = {each["key"]: each["at"] for each in deployment.entries("out")} | killed
    overlaps = set()
    for earlier, later in itertools.pairwise(grants):
        assert earlier["key"] < later["key"]
        if left.get(earlier["key"], later["at"] + 1) > later["at"]:
            overlaps.add(earlier["key"])
    assert overlaps == suspended
    print(f"{len(grants)} takes by {len({each['pid'] for each in grants})} processes;", end=" ")
    print(f"{len(deployment.ran('told'))} told; seconds to the next grant:", end=" ")
    print(", ".join(f"{fault} {seconds:.1f}" for fault, seconds in waits))
