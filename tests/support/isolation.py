"""Fixtures for every test that uses the transport in pytest's own process."""

import pytest

from kubemq_celery._consume import replies
from kubemq_celery._maintenance import standby
from kubemq_celery_common.timings import timings

from . import pace


@pytest.fixture(autouse=True)
def short_waits():
    pace.shorten()
    yield
    timings.shorten(1)


@pytest.fixture(autouse=True)
def no_lasting_threads():
    yield
    stop_lasting_threads()


def stop_standbys():
    """A standby starts threads at times of its own, and does maintenance that nobody asked for."""
    for each in standby._standbys.copy().values():
        each.stop()


def stop_lasting_threads():
    """These last as long as their process, and could reach a later test's broker."""
    stop_standbys()
    standby._standbys.clear()
    for each in replies._all.copy().values():
        each._stop()
    replies._all.clear()
