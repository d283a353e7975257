import asyncio
import threading

import pytest
from celery import Celery
from celery.exceptions import TimeoutError
from celery.result import EagerResult

from kubemq_celery_backend import aget

NEVER_PEEK_AGAIN = {"peek_timeout": 3600}


@pytest.fixture
def app(make_app):
    return make_app(NEVER_PEEK_AGAIN)


@pytest.fixture
def meanwhile(app):
    """Await a result, and call `act` on a thread once the wait has begun and read."""

    async def run(result, act, **options):
        waiter = asyncio.create_task(aget(result, **{"timeout": 60, **options}))
        await settle(app)
        assert not waiter.done()
        await asyncio.to_thread(act)
        return await waiter

    return lambda *args, **options: asyncio.run(run(*args, **options))


async def settle(app):
    """Reads take turns, so the earlier waiters have read once this one has."""
    with pytest.raises(TimeoutError):
        await asyncio.create_task(aget(app.AsyncResult("never"), timeout=0))


def test_a_result_is_awaited(app, writer, meanwhile):
    result = app.AsyncResult("t")
    assert meanwhile(result, lambda: writer.mark_as_done("t", "x" * 100_000)) == "x" * 100_000
    assert result.successful()


@pytest.mark.parametrize("timeout", [0, 0.1, "0.1"])
def test_a_wait_ends_at_its_timeout_and_can_be_repeated(app, writer, timeout, own_channels):
    result = app.AsyncResult("t")
    with pytest.raises(TimeoutError):
        asyncio.run(aget(result, timeout))
    assert own_channels() == []
    writer.mark_as_done("t", 1)
    assert asyncio.run(aget(result, timeout)) == 1


def test_a_failure_is_raised_or_returned(app, writer, meanwhile):
    with pytest.raises(KeyError, match="broken"):
        meanwhile(app.AsyncResult("t"), lambda: writer.mark_as_failure("t", KeyError("broken")))
    assert repr(asyncio.run(aget(app.AsyncResult("t"), propagate=False))) == "KeyError('broken')"


def test_the_failure_of_an_earlier_link_is_raised(app, writer, meanwhile):
    result = app.AsyncResult("second", parent=app.AsyncResult("first"))
    with pytest.raises(KeyError, match="broken"):
        meanwhile(result, lambda: writer.mark_as_failure("first", KeyError("broken")))


def test_a_group_gives_nested_values_in_order(app, writer, meanwhile):
    inner = app.GroupResult("inner", [app.AsyncResult("b"), app.AsyncResult("a")])
    group = app.GroupResult("g", [app.AsyncResult("a"), inner, app.GroupResult("empty", [])])
    values = meanwhile(group, lambda: [writer.mark_as_done(each, each) for each in "ba"])
    assert values == ["a", ["b", "a"], []] == group.get(timeout=0)


def test_a_group_fails_early_only_if_asked_to(app, writer, meanwhile):
    group = app.GroupResult("g", [app.AsyncResult("a"), app.AsyncResult("b")])
    with pytest.raises(KeyError):
        meanwhile(group, lambda: writer.mark_as_failure("b", KeyError()))
    values = meanwhile(group, lambda: writer.mark_as_done("a", 1), propagate=False)
    assert repr(values) == "[1, KeyError()]"


def test_a_cancelled_waiter_leaves_nothing_behind_and_the_others_go_on(app, writer):
    async def run():
        early, late, kept = (asyncio.create_task(aget(app.AsyncResult("t"))) for _ in range(3))
        await asyncio.sleep(0)
        early.cancel()
        await settle(app)
        late.cancel()
        await asyncio.to_thread(writer.mark_as_done, "t", 1)
        return await asyncio.gather(early, late, kept, return_exceptions=True)

    assert repr(asyncio.run(run())) == "[CancelledError(''), CancelledError(''), 1]"
    assert not app.backend._process.values.listener._hearers


def test_three_hundred_waiters_need_few_threads(app, writer):
    async def run():
        before = set(threading.enumerate())
        waiters = asyncio.gather(*(aget(app.AsyncResult(str(n)), 120) for n in range(300)))
        await settle(app)
        # The fake broker's threads are in this process too.
        assert len(set(threading.enumerate()) - before) < 20
        await asyncio.to_thread(lambda: [writer.mark_as_done(str(n), n) for n in range(300)])
        return await waiters

    assert asyncio.run(run()) == list(range(300))


def test_a_wait_resumes_after_a_kill(app, writer, restart, meanwhile):
    def restart_and_finish():
        restart(kill=True)
        writer.mark_as_done("t", 1)

    assert meanwhile(app.AsyncResult("t"), restart_and_finish) == 1


@pytest.mark.usefixtures("restart")
def test_an_outage_that_lasts_is_reported(app, kubemq_broker):
    kubemq_broker.stop()
    with pytest.raises(TimeoutError, match="Cannot reach KubeMQ"):
        asyncio.run(aget(app.AsyncResult("t"), 0.3))


def test_eager_and_ignored_results_need_no_server():
    app = Celery(set_as_current=False)
    ignored = app.AsyncResult("t")
    ignored.ignored = True
    assert asyncio.run(aget(ignored)) is None
    assert asyncio.run(aget(EagerResult("t", 5, "SUCCESS"))) == 5


def test_what_cannot_be_awaited_is_named():
    with pytest.raises(TypeError, match="takes an AsyncResult or a GroupResult, not 'some-id'"):
        asyncio.run(aget("some-id"))
    other = Celery(backend="cache+memory://", set_as_current=False)
    with pytest.raises(TypeError, match="needs the KubeMQ result backend, not CacheBackend"):
        asyncio.run(aget(other.AsyncResult("t")))
