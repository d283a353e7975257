import socket

import pytest

from kubemq_celery._consume import replies
from kubemq_celery._maintenance import standby
from kubemq_celery_common.timings import timings
from tests.support import pace
from tests.support.deployment import Deployment
from tests.support.released import unpack


@pytest.fixture(autouse=True)
def short_waits():
    timings.shorten(pace.FACTOR)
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
def deployment(kubemq_url, kubemq_prefix, tmp_path):
    deployment = Deployment(kubemq_url, kubemq_prefix, tmp_path)
    yield deployment
    deployment.close()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture
def own_broker(kubemq_broker):
    """The broker, for a test that restarts it."""
    if not hasattr(kubemq_broker, "restart"):
        pytest.skip("a shared server cannot be restarted")
    return kubemq_broker


@pytest.fixture
def dead_address():
    """A loopback port that is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
