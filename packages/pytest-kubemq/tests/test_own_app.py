"""A project that has a Celery app already. A second fake stands for its developer's broker."""

import os
import sys
import types
from pathlib import Path

import pytest
from celery import Celery

from pytest_kubemq import FakeKubeMQ
from pytest_kubemq._celery.app import cut_off, import_app, running_app

pytest_plugins = ["pytester"]

EXAMPLE = Path(__file__).absolute().parents[3] / "examples" / "testing"
# Pants gives a relative path, and pytester changes directory.
PYTHON_PATH = os.pathsep.join(map(os.path.abspath, sys.path))

SHOP = """
import os
from celery import Celery

URL = os.environ["CELERY_BROKER_URL"]
app = Celery("shop", broker=URL, backend=URL, task_routes={"shop.remind": {"queue": "mail"}})

@app.task
def remind(order):
    return f"reminded {order.strip()}"
"""
TESTS = """
import pytest, shop

shop.remind.delay("while collecting")

@pytest.mark.kubemq(only="fake")
def test_a_routed_task(kubemq_broker, kubemq_celery_worker):
    assert shop.remind.delay("a").get(timeout=5) == "reminded a"
    assert [(task.name, task.queue) for task in kubemq_broker.tasks()] == [("shop.remind", "mail")]

def test_with_no_fixture():
    assert shop.remind.delay("b").state == "PENDING"

def test_a_factory_configures_it_again():
    shop.app.conf.update(broker_url=shop.URL, result_backend=shop.URL)
    with pytest.warns(UserWarning, match="ignores a broker_url"), shop.app.connection() as made:
        assert shop.remind.apply_async(["c"], connection=made).state == "PENDING"

def test_a_task_is_left_behind(kubemq_broker):
    shop.remind.delay("d")
    assert any(channel.endswith("mail") for channel in kubemq_broker.channels())

def test_that_fails(kubemq_celery_worker):
    shop.remind.apply_async(["later"], countdown=3600)
    shop.remind.delay(["{0} %s <b>\\n"]).get(timeout=30)
"""


@pytest.fixture
def developers():
    with FakeKubeMQ() as broker:
        yield broker


@pytest.fixture
def run(pytester, monkeypatch, developers):
    """Runs pytest in a process that has only the plugins that it is given."""
    monkeypatch.delenv("PYTEST_KUBEMQ", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", PYTHON_PATH)
    for variable in ("CELERY_BROKER_URL", "KUBEMQ_URL"):
        monkeypatch.setenv(variable, developers.url)
    return lambda *options: pytester.runpytest_subprocess("-p", "pytest_kubemq", *options)


@pytest.fixture
def project(pytester):
    pytester.makeini("[pytest]\nkubemq_app = shop : app")
    pytester.makepyfile(shop=SHOP, test_shop=TESTS)


def assert_reports_the_failure(result, scheduled):
    result.stdout.fnmatch_lines(
        [
            "*- KubeMQ broker -*",
            f"*kombu.delay.mail.*: {scheduled}",
            "*- Celery tasks -*",
            "* shop.remind* sent to mail, eta *'later'*",
            "* shop.remind* sent to mail: *'{0} %s <b>*",
            "* shop.remind* started",
            "* shop.remind* raised AttributeError(*",
        ]
    )
    result.stdout.no_fnmatch_line("*kombu.journal*waiting*")


@pytest.mark.kubemq(only="fake")
def test_one_ini_line_is_enough(run, project, developers):
    result = run()
    result.assert_outcomes(passed=4, failed=1)
    assert_reports_the_failure(result, "1 waiting: shop.remind*")
    assert developers.channels() == []


def test_on_a_shared_server_each_test_has_a_namespace(run, project, developers, kubemq_broker):
    others = set(kubemq_broker.channels())
    result = run(f"--kubemq={kubemq_broker.address}", f"--kubemq-profile={kubemq_broker.profile}")
    result.assert_outcomes(passed=3, skipped=1, failed=1)
    assert_reports_the_failure(result, "[1-9]* waiting or held, pads included")
    result.stdout.no_fnmatch_line("*reminded d*")
    queues = [name.split(".") for name in set(kubemq_broker.channels()) - others]
    assert len([name for name in queues if name[0] == "ns" and name[2:] == ["mail"]]) == 2
    assert developers.channels() == []


@pytest.mark.kubemq(only="fake")
@pytest.mark.skipif(not EXAMPLE.exists(), reason="it needs the whole checkout")
def test_the_example_passes_with_django_and_xdist(run, developers):
    plugins = ["-p", "pytest_django.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    run(*plugins, "-n", "1", "-k", "week or days", EXAMPLE).assert_outcomes(passed=2)
    assert developers.channels() == []


@pytest.mark.kubemq(only="fake")
def test_the_app_is_put_back_with_its_pool_and_backend(kubemq_broker, kubemq_prefix, developers):
    settings = {"CELERY_BROKER_URL": developers.url, "CELERY_RESULT_BACKEND": developers.url}
    app = Celery("shop", set_as_current=False)
    app.config_from_object({**settings, "CELERY_TASK_DEFAULT_QUEUE": "shop"}, namespace="CELERY")

    def use(name):
        app.backend.store_result(app.send_task(name, task_id=name).id, name, "SUCCESS")
        return app.pool, app.producer_pool, app.backend, app.conf.broker_url

    before = use("before")
    with running_app(kubemq_broker, kubemq_prefix, app) as running:
        assert running is app
        app.conf.task_default_priority = 0
        use("during")
    assert use("after") == before
    assert app.conf.task_default_priority is None

    assert [(task.name, task.queue) for task in kubemq_broker.tasks()] == [("during", "shop")]
    assert [task.name for task in developers.tasks()] == ["before", "after"]
    channels = {f"celery-result-{name}": name for name in ("before", "during", "after")}
    results = [
        {channels[name] for name in broker.channels() if name in channels}
        for broker in (kubemq_broker, developers)
    ]
    assert results == [{"during"}, {"before", "after"}]


@pytest.mark.parametrize(
    ("backend", "choice", "used"),
    [
        ("django-db", "auto", "django-db"),
        ("django-db", "kubemq", "kubemq://"),
        ("rpc://", "auto", "kubemq://"),
        ("rpc://", "own", "rpc://"),
    ],
)
def test_an_app_can_keep_its_result_backend(kubemq_broker, kubemq_prefix, backend, choice, used):
    app = Celery("shop", backend=backend, set_as_current=False)
    with cut_off(app, choice), running_app(kubemq_broker, kubemq_prefix, app, choice):
        assert app.backend_cls == app.conf.result_backend
        assert app.conf.result_backend.startswith(used)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_such_shop:app", "No module named 'no_such_shop'.*check pythonpath"),
        ("a_shop:nothing", "no attribute 'nothing'"),
        ("a_shop:create_app", "not a Celery app; call a factory in a fixture named kubemq_app"),
    ],
)
def test_a_wrong_setting_names_its_cause(monkeypatch, tmp_path, name, cause):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "a_shop", module := types.ModuleType("a_shop"))
    module.create_app = lambda: Celery()
    with pytest.raises(ValueError, match=f"kubemq_app = {name}.*{cause}"):
        import_app(name, tmp_path)
