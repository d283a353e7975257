"""KubeMQContainer, as far as it goes with no Docker engine. `--kubemq=container` does the rest."""

import sys
from unittest import mock

import pytest

from pytest_kubemq import BrokerError, FakeKubeMQ, KubeMQContainer


@pytest.fixture(autouse=True)
def no_licence(monkeypatch):
    for suffix in ("LICENSE_KEY", "LICENSE_DATA", "LICENSE_FILE", "TOKEN"):
        monkeypatch.delenv(f"KUBEMQ_{suffix}", raising=False)


@pytest.fixture
def docker():
    """Testcontainers' class, held to its real signatures, with a fake broker as the container."""
    target = "testcontainers.core.container.DockerContainer"
    with mock.patch(target, autospec=True) as factory, FakeKubeMQ() as server:
        container = factory.return_value
        container.with_exposed_ports.return_value = container
        host, port = server.address.split(":")
        container.get_container_host_ip.return_value = host
        container.get_exposed_port.return_value = int(port)
        yield factory, container, server


def environment(container):
    return dict(call.args for call in container.with_env.call_args_list)


def test_it_runs_the_community_image_until_it_is_stopped(docker):
    factory, container, server = docker
    with KubeMQContainer() as broker:
        assert (broker.url, broker.channels()) == (server.url, [])
        container.stop.assert_not_called()
    factory.assert_called_once_with("kubemq/kubemq-community:latest")
    container.with_exposed_ports.assert_called_once_with(50000)
    container.stop.assert_called_once_with()
    assert environment(container) == {}


def test_it_passes_on_the_image_the_licence_and_the_settings(docker, monkeypatch, tmp_path):
    factory, container, _ = docker
    (tmp_path / "licence").touch()
    monkeypatch.setenv("KUBEMQ_LICENSE_KEY", "key")
    monkeypatch.setenv("KUBEMQ_LICENSE_FILE", str(tmp_path / "licence"))
    with KubeMQContainer(" other:1 ", env={"LOG_LEVEL": "debug"}, max_delay_seconds=5):
        factory.assert_called_once_with("other:1")
    assert environment(container) == {
        "KUBEMQ_LICENSE_KEY": "key",
        "KUBEMQ_LICENSE_FILE": "/kubemq-license",
        "LOG_LEVEL": "debug",
        "QUEUE_MAX_DELAY_SECONDS": "5",
    }
    mount = mock.call(str(tmp_path / "licence"), "/kubemq-license", "ro")
    assert container.with_volume_mapping.call_args_list == [mount]


def test_the_message_limit_is_given_under_the_name_that_each_image_reads(docker):
    _, container, _ = docker
    with KubeMQContainer(max_message_bytes=2048):
        pass
    assert environment(container) == {
        "GRPC_BODY_LIMIT": "2048",
        "CONNECTORS_GRPC_BODY_LIMIT": "2048",
    }


def test_it_is_not_ready_until_ping_answers(docker):
    _, container, server = docker
    server.stop()
    checks = container.get_wrapped_container.return_value.reload
    checks.side_effect = lambda: checks.call_count == 3 and server.start()
    with KubeMQContainer():
        assert checks.call_count == 3


def test_a_container_that_exits_is_reported_and_removed(docker):
    _, container, _ = docker
    wrapped = container.get_wrapped_container.return_value
    wrapped.status, wrapped.logs.return_value = "exited", b"no licence"
    with pytest.raises(BrokerError, match="exited before it answered Ping\nno licence"):
        KubeMQContainer().start()
    container.stop.assert_called_once_with()


def test_a_missing_licence_file_is_named(docker):
    with pytest.raises(BrokerError, match="KUBEMQ_LICENSE_FILE must be an existing file"):
        KubeMQContainer(env={"KUBEMQ_LICENSE_FILE": "missing"}).start()


def test_without_testcontainers_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "testcontainers.core.container", None)
    with pytest.raises(BrokerError, match=r"pytest-kubemq\[container\]"):
        KubeMQContainer().start()
