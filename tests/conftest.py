import socket

import pytest

from tests.support.deployment import Deployment
from tests.support.isolation import no_lasting_threads, short_waits  # noqa: F401
from tests.support.released import unpack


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
