import contextlib

import pytest
from kombu import Connection

from kubemq_celery._consume import replies
from kubemq_celery._maintenance import standby
from kubemq_celery_common.timings import timings


@pytest.fixture(autouse=True)
def short_waits():
    timings.shorten(0.4)
    yield
    timings.shorten(1)


@pytest.fixture(autouse=True)
def stop_standbys():
    """A standby starts threads at times of its own, and would go on dialling a test's broker."""

    def stop():
        for each in standby._standbys.copy().values():
            each.stop()

    yield stop
    stop()
    standby._standbys.clear()


@pytest.fixture(autouse=True)
def stop_awaiting_replies():
    """That thread lasts as long as its process, and could reach a later test's broker."""
    yield
    for each in replies._all.copy().values():
        each._stop()
    replies._all.clear()


@pytest.fixture
def connect(kubemq_url):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Connection(kubemq_url, transport_options=options)
        )


@pytest.fixture
def name(kubemq_prefix):
    return f"{kubemq_prefix}queue"
