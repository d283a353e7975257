"""TLS, client certificates and tokens."""

import contextlib
import os
import types
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme
from kombu.exceptions import OperationalError

from kubemq_celery._celery.worker import KubeMQStep
from pytest_kubemq import FakeKubeMQ, KubeMQProcess
from tests.support.commands import ask

TOKEN = "s3cret/t@ken"


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    blobs = {"ca": authority.cert_pem, "other_ca": trustme.CA().cert_pem}
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        blobs.update({name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem})
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


@pytest.fixture
def serve_tls(own_broker, pem):
    """Start a broker of the kind under test that serves TLS, and return its address."""

    def serve(**settings):
        settings.update(
            tls_cert_file=pem["server"], tls_key_file=pem["server_key"], tls_ca_file=pem["ca"]
        )
        if isinstance(own_broker, FakeKubeMQ):
            broker = FakeKubeMQ(**settings)
        else:
            broker = KubeMQProcess(os.environ["KUBEMQ_SERVER_BIN"], **settings)
        return stack.enter_context(broker).address

    with contextlib.ExitStack() as stack:
        yield serve


def use(deployment, url, **options):
    options["max_retries"] = 0
    deployment.configure(broker_url=url, broker_transport_options=options)


@pytest.mark.parametrize("by", ["options", "broker_use_ssl"])
@pytest.mark.parametrize(
    "mutual", [False, pytest.param(True, marks=pytest.mark.kubemq(only="fake"))]
)
def test_tasks_and_results_travel_over_tls(deployment, serve_tls, pem, by, mutual):
    url = f"kubemq+tls://{serve_tls(mutual_tls=True) if mutual else serve_tls()}"
    files = [pem["ca"], pem["client"], pem["client_key"]][: 3 if mutual else 1]
    deployment.configure(broker_url=url, result_backend=url)
    if by == "options":
        options = dict(zip(["tls_ca_file", "tls_cert_file", "tls_key_file"], files, strict=False))
        deployment.configure(
            broker_transport_options=options, result_backend_transport_options=options
        )
    else:
        use_ssl = dict(zip(["ca_certs", "certfile", "keyfile"], files, strict=False))
        deployment.configure(broker_use_ssl=use_ssl)
    deployment.worker()
    assert deployment.send("add", 4, 6).get(timeout=30) == 10


def test_failover_keeps_tls(deployment, serve_tls, pem, dead_address):
    live = f"kubemq+tls://{serve_tls()}"
    deployment.configure(
        broker_url=f"kubemq+tls://{dead_address};{live}",
        broker_transport_options={"tls_ca_file": pem["ca"]},
    )
    worker = deployment.worker()
    deployment.send("work", "key")
    deployment.wait_for_count(1)
    assert f"Connected to {live}" in worker.log


def test_an_authority_that_notepad_saved_is_read(deployment, serve_tls, pem, tmp_path):
    (saved := tmp_path / "saved.pem").write_text(
        Path(pem["ca"]).read_text(), encoding="utf-8-sig", newline="\r\n"
    )
    use(deployment, f"kubemq+tls://{serve_tls()}", tls_ca_file=saved)
    assert deployment.send("add", 1, 2, retry=False).id


def test_an_untrusted_server_is_refused(deployment, serve_tls, pem):
    use(deployment, f"kubemq+tls://{serve_tls()}", tls_ca_file=pem["other_ca"])
    with pytest.raises(OperationalError, match="check the certificates"):
        deployment.send("add", 1, 2, retry=False)


def test_tls_never_falls_back_to_plain_text(deployment, kubemq_address, pem):
    use(deployment, f"kubemq+tls://{kubemq_address}", tls_ca_file=pem["ca"])
    with pytest.raises(OperationalError, match="TLS with KubeMQ"):
        deployment.send("add", 1, 2, retry=False)
    use(deployment, deployment.url)
    deployment.wait_for_size(0)


def test_a_plain_url_for_a_tls_server_gets_a_hint(deployment, serve_tls):
    use(deployment, f"kubemq://{serve_tls()}")
    with pytest.raises(OperationalError, match="may require TLS"):
        deployment.send("add", 1, 2, retry=False)


@pytest.mark.kubemq(only="fake")
def test_a_missing_client_certificate_is_named(deployment, serve_tls, pem):
    use(deployment, f"kubemq+tls://{serve_tls(mutual_tls=True)}", tls_ca_file=pem["ca"])
    with pytest.raises(OperationalError, match="certificate"):
        deployment.send("add", 1, 2, retry=False)


@pytest.mark.kubemq(only="fake", token=TOKEN)
@pytest.mark.parametrize(("token", "says"), [("", "requires a token"), ("wr0ng", "rejected the")])
def test_a_wrong_token_is_named_but_not_shown(deployment, token, says):
    use(deployment, deployment.url, auth_token=token)
    with pytest.raises(OperationalError, match=says) as raised:
        deployment.send("add", 1, 2, retry=False)
    assert "wr0ng" not in str(raised.value)


@pytest.mark.kubemq(only="fake", token=TOKEN)
@pytest.mark.parametrize("given", ["url", "option"])
def test_the_token_is_never_shown(deployment, kubemq_address, dead_address, given):
    if given == "url":
        first, url = (
            f"kubemq://:{quote(TOKEN, safe='')}@{each}" for each in (dead_address, kubemq_address)
        )
        deployment.configure(broker_url=f"{url};{first}", result_backend=url)
    else:
        deployment.configure(
            result_backend=deployment.url,
            broker_transport_options={"auth_token": TOKEN},
            result_backend_transport_options={"auth_token": TOKEN},
        )
    worker = deployment.worker("-l", "debug")
    assert deployment.send("add", 4, 6).get(timeout=30) == 10
    inspect = deployment.app.control.inspect(limit=1, timeout=30)
    shown = [inspect.stats(), inspect.conf(), inspect.report(), deployment.run("report")[1]]
    for text in map(str, [*shown, worker.log]):
        assert "kubemq" in text
        assert "s3cret" not in text


def test_a_proxy_s_credentials_are_never_shown(deployment):
    deployment.configure(broker_transport_options={"proxy": "http://user:s3cret@127.0.0.1:1"})
    connection = deployment.app.connection_for_read()
    consumer = types.SimpleNamespace(connection=connection)
    assert "s3cret" not in str(KubeMQStep.info(None, consumer))


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [1, 2])
def test_nothing_opens_a_pickle_that_the_app_does_not_accept(deployment, tmp_path, protocol):
    sender = deployment.new_app(task_serializer="pickle", task_protocol=protocol)
    bomb = Bomb(tmp_path / "opened")
    for options in ({}, {}, {"countdown": 3600}):
        sender.send_task("work", [bomb], **options)
    with sender.connection_for_read() as connection:
        connection.default_channel.basic_get(deployment.queue).reject()
    for shelf in ("waiting", "scheduled", "dead-letters"):
        (row,) = ask(deployment, shelf, "list")
        assert row["arguments"] is None
    elsewhere = {"broker_transport_options": {"namespace": deployment.prefix}}
    for command in (
        ["dead-letters", "requeue"],
        ["waiting", "move", "--to-queue", deployment.name("other")],
        ["move", "--to-namespace", deployment.prefix],
    ):
        ask(deployment, *command)
    assert ask(deployment, "scheduled", "cancel", "-f", **elsewhere)["cancelled"]
    assert ask(deployment, "waiting", "delete", "-f", **elsewhere) == {"deleted": 2}
    assert not os.path.exists(bomb.path)
