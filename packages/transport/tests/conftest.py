import contextlib

import pytest
from kombu import Connection

import kubemq_celery  # noqa: F401
from kubemq_celery_common.timings import timings


@pytest.fixture(autouse=True)
def short_waits():
    timings.shorten(0.4)
    yield
    timings.shorten(1)


@pytest.fixture
def connect(kubemq_url):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Connection(kubemq_url, transport_options=options)
        )


@pytest.fixture
def name(kubemq_prefix):
    return f"{kubemq_prefix}queue"
