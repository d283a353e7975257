import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings


def pytest_generate_tests(metafunc):
    """Run a test on both layouts, unless it names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "layout" in metafunc.fixturenames and not any("layout" in mark.args[0] for mark in marks):
        metafunc.parametrize("layout", ["per-task", "shared"])


@pytest.fixture
def make_app(kubemq_url, kubemq_prefix, layout):
    """Make apps that share results but no cache, as separate processes would."""
    apps = []

    def make(options=(), url=kubemq_url, **config):
        app = Celery("tests", broker="memory://", backend=url, set_as_current=False)
        options = {"result_channel_prefix": kubemq_prefix, "result_layout": layout, **dict(options)}
        app.conf.update(
            result_backend_transport_options=options,
            task_default_queue=f"{kubemq_prefix}queue",
            **config,
        )
        apps.append(app)
        return app

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def writer(make_app):
    return make_app().backend


@pytest.fixture
def client(kubemq_url):
    return Client(Settings.read(kubemq_url, {}))


@pytest.fixture
def pool():
    executor = ThreadPoolExecutor(32)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def together(pool):
    """Call a function on each item, all at the same moment, and return the results."""

    def run(function, items):
        items = list(items)
        start = threading.Barrier(len(items))
        return list(pool.map(lambda item: (start.wait(), function(item))[1], items))

    return run
