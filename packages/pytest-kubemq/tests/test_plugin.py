"""The plugin, as a downstream project's own pytest run meets it."""

import importlib.metadata
import os
import sys

import pytest

import pytest_kubemq
from pytest_kubemq import FakeKubeMQ

pytest_plugins = ["pytester"]

USES_BROKER = "def test_it(kubemq_url): print('url is', kubemq_url)"
# Pants gives a relative path, and pytester changes directory.
PYTHON_PATH = os.pathsep.join(map(os.path.abspath, sys.path))


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on some source, in a process that has no plugin but this one."""
    monkeypatch.delenv("PYTEST_KUBEMQ", raising=False)
    monkeypatch.delenv("PYTEST_KUBEMQ_PROFILE", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", PYTHON_PATH)

    def run(source, *options):
        pytester.makepyfile(source)
        return pytester.runpytest_subprocess("-p", "pytest_kubemq", "-rs", "-s", *options)

    return run


@pytest.fixture
def server():
    """Stands in for a server that someone else runs."""
    with FakeKubeMQ() as broker:
        yield broker


def test_every_public_name_can_be_imported():
    assert [getattr(pytest_kubemq, name).__name__ for name in pytest_kubemq.__all__] == (
        pytest_kubemq.__all__
    )


@pytest.mark.skipif(
    not importlib.metadata.entry_points(group="pytest11", name="pytest_kubemq"),
    reason="the distribution is not installed",
)
@pytest.mark.parametrize("options", [[], ["-p", "pytest_kubemq"]])
def test_it_loads_by_entry_point_with_or_without_the_flag(pytester, monkeypatch, options):
    monkeypatch.delenv("PYTEST_KUBEMQ", raising=False)
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", raising=False)
    pytester.makepyfile(USES_BROKER)
    pytester.runpytest_subprocess(*options).assert_outcomes(passed=1, warnings=0)


def test_a_run_that_does_not_use_it_imports_nothing_heavy(run):
    source = """
        import sys

        def test_it():
            assert not {"grpc", "kubemq", "celery", "testcontainers"} & set(sys.modules)
    """
    run(source).assert_outcomes(passed=1)


def test_each_test_gets_an_empty_broker_and_its_own_prefix(run):
    source = """
        import kubemq, pytest

        prefixes = set()

        @pytest.mark.parametrize("turn", range(3))
        def test_it(kubemq_broker, kubemq_address, kubemq_url, kubemq_prefix, turn):
            assert kubemq_url == f"kubemq://{kubemq_address}"
            assert kubemq_broker.channels() == []
            assert kubemq_prefix not in prefixes
            prefixes.add(kubemq_prefix)
            with kubemq.QueuesClient(kubemq_address, "tests") as client:
                client.send_queue_message_simple(kubemq.QueueMessage("q", body=b"1"))
            assert kubemq_broker.channels() == ["q"]
    """
    run(source).assert_outcomes(passed=3)


def test_the_option_beats_the_variable_which_beats_the_ini_file(run, pytester, monkeypatch, server):
    pytester.makeini(f"[pytest]\nkubemq = {server.address}")
    assert server.url in run(USES_BROKER).stdout.str()
    monkeypatch.setenv("PYTEST_KUBEMQ", "fake")
    result = run(USES_BROKER)
    result.assert_outcomes(passed=1)
    assert server.url not in result.stdout.str()
    assert server.url in run(USES_BROKER, f"--kubemq={server.address}").stdout.str()


def test_a_bad_mode_is_a_usage_error_that_names_its_source(run, monkeypatch):
    monkeypatch.setenv("PYTEST_KUBEMQ", "fak")
    run(USES_BROKER).stderr.fnmatch_lines(["ERROR: PYTEST_KUBEMQ: expected fake,*not 'fak'"])
    monkeypatch.delenv("KUBEMQ_SERVER_BIN", raising=False)
    result = run(USES_BROKER, "--kubemq=process")
    result.stderr.fnmatch_lines(["ERROR: --kubemq: *KUBEMQ_SERVER_BIN"])


def test_the_profile_is_chosen_like_the_mode_and_a_marker_beats_it(run, monkeypatch, server):
    source = """
        import pytest

        def test_unmarked(kubemq_broker):
            assert kubemq_broker.profile == "current"

        @pytest.mark.kubemq(profile="community")
        def test_marked(kubemq_broker):
            assert kubemq_broker.profile == "community"
    """
    monkeypatch.setenv("PYTEST_KUBEMQ_PROFILE", "Current")
    run(source, f"--kubemq={server.address}").assert_outcomes(passed=1, skipped=1)
    monkeypatch.setenv("PYTEST_KUBEMQ_PROFILE", "next")
    run(source, "--kubemq-profile=current").assert_outcomes(passed=2)
    run(source).stderr.fnmatch_lines(["ERROR: PYTEST_KUBEMQ_PROFILE: *community or current*'next'"])


def test_a_server_that_is_down_is_reported_without_a_traceback(run, server):
    server.stop()
    result = run(USES_BROKER, f"--kubemq={server.address}")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"KubeMQ at {server.address} did not answer Ping*"])
    result.stdout.no_fnmatch_line("*.py:*Error")


def test_the_marker_skips_what_a_mode_cannot_provide(run, server):
    source = """
        import pytest

        @pytest.mark.kubemq(only=" Fake ")
        def test_fake(): print("ran fake")

        @pytest.mark.kubemq(only="real")
        def test_real(): print("ran real")

        @pytest.mark.kubemq(max_delay_seconds=5)
        def test_setting(kubemq_broker): print("ran setting")
    """
    on_fake = run(source)
    on_fake.assert_outcomes(passed=2, skipped=1)
    on_fake.stdout.fnmatch_lines(["*ran fake", "*ran setting", "SKIPPED*needs a real KubeMQ*"])
    on_real = run(source, f"--kubemq={server.address}")
    on_real.assert_outcomes(passed=1, skipped=2)
    on_real.stdout.fnmatch_lines(["*ran real", "SKIPPED*cannot set max_delay_seconds on the*"])


def test_markers_add_up_and_the_nearest_wins(run):
    source = """
        import kubemq, pytest

        pytestmark = pytest.mark.kubemq(only="real", max_delay_seconds=5, token="secret")

        @pytest.mark.kubemq(only="fake", max_delay_seconds=10)
        def test_it(kubemq_address):
            with kubemq.QueuesClient(kubemq_address, "tests", auth_token="secret") as client:
                refused = [
                    client.send_queue_message_simple(
                        kubemq.QueueMessage("q", body=b"1", delay_in_seconds=delay)
                    ).is_error
                    for delay in (10, 11)
                ]
            assert refused == [False, True]
    """
    run(source).assert_outcomes(passed=1)


def test_a_bad_marker_fails_its_own_test(run):
    source = """
        import pytest

        @pytest.mark.kubemq("fake")
        def test_positional(): ...

        @pytest.mark.kubemq(only="both")
        def test_only(): ...

        @pytest.mark.kubemq(tokn="secret")
        def test_misspelt(): ...
    """
    result = run(source)
    result.assert_outcomes(errors=3)
    result.stdout.fnmatch_lines(
        [
            "bad kubemq marker: it takes keywords only, as in only='fake'",
            "bad kubemq marker: only must be 'fake' or 'real', not 'both'",
            "bad kubemq marker: unknown KubeMQ setting 'tokn'; try token*",
        ]
    )


def test_the_container_mode_without_docker_says_so_in_a_line(run, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("HOME", str(tmp_path))
    result = run(USES_BROKER, "--kubemq=container")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["cannot run kubemq/*; is Docker installed and running?*"])
