import pytest

from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings


@pytest.fixture
def client(kubemq_url):
    return Client(Settings.read(kubemq_url, {}))


@pytest.fixture
def channel(kubemq_prefix):
    return f"{kubemq_prefix}channel"
