"""The conformance suite: facts about the wire that hold on the fake and on a real server alike.

A real server takes seconds to start, so most tests share one and keep apart by channel name.
A test that needs a broker to itself asks for `kubemq_broker`.
"""

import pytest

from pytest_kubemq._plugin import _SUPPLIER
from pytest_kubemq._settings import UnsupportedSetting


@pytest.fixture(autouse=True)
def community_by_default(request):
    """These are facts about the community server, unless a test names another profile."""
    if not any("profile" in marker.kwargs for marker in request.node.iter_markers("kubemq")):
        request.node.add_marker(pytest.mark.kubemq(profile="community"))


@pytest.fixture(scope="session")
def shared_broker(pytestconfig):
    try:
        with pytestconfig.stash[_SUPPLIER].broker({"profile": "community"}) as broker:
            yield broker
    except UnsupportedSetting as reason:
        pytest.skip(str(reason))


@pytest.fixture
def wire(request, connect):
    own = "kubemq_broker" in request.fixturenames
    return connect(request.getfixturevalue("kubemq_broker" if own else "shared_broker"))


@pytest.fixture
def own_broker(kubemq_broker):
    if not hasattr(kubemq_broker, "restart"):
        pytest.skip("needs a broker that no other test uses")
    return kubemq_broker


@pytest.fixture
def q(kubemq_prefix):
    """A channel name of this test's own."""
    return f"{kubemq_prefix}q"
