import contextlib

import pytest
from kombu import Connection

from tests.support.isolation import no_lasting_threads, short_waits  # noqa: F401


@pytest.fixture
def connect(kubemq_url):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Connection(kubemq_url, transport_options=options)
        )


@pytest.fixture
def name(kubemq_prefix):
    return f"{kubemq_prefix}queue"
