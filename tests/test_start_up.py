"""Installing the transport registers its URLs, and costs other programs next to nothing."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.programs import ADDS_ON_A_WORKER


def python(source, *arguments, options=()):
    command = [sys.executable, *options, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_process_that_never_imports_kombu_loads_one_small_module():
    source = """
        import sys
        print([name for name in sys.modules if "kubemq" in name or "kombu" in name])
    """
    assert python(source) == "['_kubemq_celery_hook']"
    source = """
        import site, sys
        sys.path += sys.argv[1:]
        before = set(sys.modules)
        import _kubemq_celery_hook
        print(set(sys.modules) - before)
    """
    assert python(source, *sys.path, options=["-S"]) == "{'_kubemq_celery_hook'}"


@pytest.mark.parametrize("first", ["", "import kubemq_celery"], ids=["installed", "imported"])
def test_a_worker_on_another_broker_loads_no_grpc_and_is_not_patched(first):
    source = f"""
        {first}
        import sys, celery, celery.bin.celery, flower.utils.broker
        from celery.contrib.testing.worker import start_worker

        app = celery.Celery(broker="memory://", backend="cache+memory://")
        app.conf.broker_transport_options = dict(polling_interval=0.01)

        @app.task
        def add(x, y):
            return x + y

        with start_worker(app, perform_ping_check=False):
            assert add.delay(4, 6).get(timeout=30, interval=0.01) == 10

        assert not {{"grpc", "kubemq_celery._celery"}} & set(sys.modules)
        assert "kubemq" not in celery.platforms.close_open_fds.__module__
        assert flower.utils.broker.Broker.__new__.__module__ == "flower.utils.broker"
        assert not celery.signals.before_task_publish.receivers
        assert not app.steps["consumer"]
    """
    python(source)


@pytest.mark.parametrize("scheme", ["kubemq", "KubeMQ"])
def test_a_program_with_no_import_of_ours_gets_a_result(kubemq_address, kubemq_prefix, scheme):
    checks = """
        assert [step.label for step in app.steps["consumer"]] == ["KubeMQ"]
        assert "kubemq" in celery.platforms.close_open_fds.__module__
        assert celery.signals.before_task_publish.receivers
    """
    source = ADDS_ON_A_WORKER + textwrap.dedent(checks)
    assert python(source, f"{scheme}://{kubemq_address}/{kubemq_prefix}", kubemq_prefix) == "10"


def test_the_backend_alone_keeps_grpcs_files_open_in_a_child():
    source = """
        import celery
        celery.Celery(broker="memory://", backend="kubemq://127.0.0.1:1").backend
        print(celery.platforms.close_open_fds.__module__)
    """
    assert python(source).startswith("kubemq_celery.")


def test_a_gevent_worker_with_a_tls_url_gets_its_step():
    source = """
        import gevent.monkey; gevent.monkey.patch_all()
        import celery

        app = celery.Celery(broker="kubemq+tls://127.0.0.1:1")
        app.WorkController(pool="gevent")
        print([step.label for step in app.steps["consumer"]])
    """
    assert python(source) == "['KubeMQ']"


@pytest.mark.parametrize(
    "imports", ["kubemq_celery, kombu.transport", "kombu.transport, kubemq_celery"]
)
def test_the_import_registers_the_urls_where_no_pth_file_is_read(imports):
    source = f"""
        import sys
        sys.path += sys.argv[1:]
        import {imports}
        print(kombu.transport.TRANSPORT_ALIASES["kubemq"])
    """
    assert python(source, *sys.path, options=["-S"]) == "kubemq_celery.transport:Transport"


def test_the_hook_leaves_kombus_module_as_it_was_and_works_beside_another():
    source = """
        import importlib.util, sys

        class Agent:
            busy = False

            def find_spec(self, name, path, target=None):
                if name == "kombu.transport" and not self.busy:
                    self.busy = True
                    try:
                        return importlib.util.find_spec(name)
                    finally:
                        self.busy = False

        sys.meta_path[:1] = [Agent(), sys.meta_path[0], Agent()]
        assert importlib.util.find_spec("kombu.transport").loader.is_package("kombu.transport")
        import kombu.transport as module
        assert "kubemq" in module.TRANSPORT_ALIASES
        print(type(module.__loader__).__name__, type(module.__spec__.loader).__name__)
    """
    assert python(source) == "SourceFileLoader SourceFileLoader"


@pytest.mark.skipif(sys.platform != "linux", reason="only there are a child's stacks changed")
def test_a_child_keeps_the_small_thread_stacks_that_the_program_chose(kubemq_url):
    source = """
        import os, resource, sys, threading, kombu

        threading.stack_size(2**18)
        kombu.Connection(sys.argv[1]).connect()
        if not os.fork():
            print((threading.stack_size() - 2**18) / resource.getpagesize(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(source, kubemq_url) == "1.0"
