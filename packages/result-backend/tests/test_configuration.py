import pytest
import trustme
from celery import Celery

from kubemq_celery_common import AuthenticationFailed, ConfigurationError, KubeMQWarning
from pytest_kubemq import FakeKubeMQ

TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def tls_files(tmp_path):
    """An authority, and one certificate from it that serves both ends."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {
        "tls_ca_file": authority.cert_pem,
        "tls_cert_file": issued.cert_chain_pems[0],
        "tls_key_file": issued.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


def backend_for(url, **config):
    app = Celery(backend=url, set_as_current=False)
    app.conf.update(config)
    return app.backend


def round_trip(backend):
    backend.mark_as_done("t", 1)
    return backend.get_result("t")


@pytest.mark.kubemq(only="fake")
def test_sending_tasks_costs_the_backend_nothing(app, kubemq_broker):
    app.send_task("elsewhere")
    (app.signature("elsewhere") | app.signature("elsewhere")).delay()
    assert kubemq_broker.channels() == []


def test_mutual_tls_by_options_and_by_broker_use_ssl(tls_files):
    use_ssl = dict(zip(["ca_certs", "certfile", "keyfile"], tls_files.values(), strict=True))
    with FakeKubeMQ(mutual_tls=True, **tls_files) as broker:
        plain_url = f"kubemq://{broker.address}"
        assert round_trip(backend_for(broker.url, result_backend_transport_options=tls_files)) == 1
        assert round_trip(backend_for(broker.url, broker_use_ssl=use_ssl)) == 1
        assert round_trip(backend_for(plain_url, broker_url=plain_url, broker_use_ssl=use_ssl)) == 1


def test_an_unknown_certificate_is_refused(tls_files):
    with FakeKubeMQ(**tls_files) as broker:
        backend = backend_for(broker.url)
        with pytest.raises(AuthenticationFailed, match="certificate"):
            backend.app.AsyncResult("t").get(timeout=30)


def test_the_tls_of_another_broker_is_not_applied(make_app):
    assert round_trip(make_app(broker_use_ssl=True).backend) == 1


@pytest.mark.kubemq(only="fake", token=TOKEN)
def test_a_token_is_sent_and_a_wrong_one_is_reported(make_app, kubemq_address):
    assert round_trip(make_app(url=f"kubemq://:{TOKEN}@{kubemq_address}").backend) == 1
    app = make_app({"auth_token": "wr0ng"})
    for attempt in (lambda: app.backend.mark_as_done("t", 1), app.AsyncResult("t").get):
        with pytest.raises(AuthenticationFailed, match="rejected the token") as caught:
            attempt()
        assert "wr0ng" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["kubemq", "kubemq+tls"])
def test_the_token_is_not_shown(scheme):
    url = f"{scheme}://:{TOKEN}@127.0.0.1:1"
    options = {"auth_token": TOKEN}
    backend = backend_for(url, broker_url="memory://", result_backend_transport_options=options)
    assert backend.as_uri() == f"{scheme}://:**@127.0.0.1:1"
    assert backend.as_uri(include_password=True) == url
    assert TOKEN not in backend.app.bugreport()


@pytest.mark.parametrize(
    ("url", "config", "complaint"),
    [
        ("kubemq://a:1;kubemq://b:1", {}, "one URL"),
        ("kubemq://host/a/b", {}, "the path is the namespace"),
        ("kubemq://", {"result_expires": "soon"}, "result_expires must be a number"),
        ("kubemq://", {"result_chord_expires": "soon"}, "result_chord_expires must be a number"),
        ("kubemq://", {"result_expires": -1}, "result_expires must be a number"),
        ("kubemq://", {"result_backend_transport_options": {"peek_timeout": 0}}, "peek_timeout"),
        (
            "kubemq://",
            {"result_backend_transport_options": {"result_layout": "sharded"}},
            "'result_layout' must be 'auto', 'per-task' or 'shared', not 'sharded'",
        ),
    ],
)
def test_bad_settings_are_named(url, config, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        backend_for(url, **config)


def test_a_misspelt_option_gets_a_warning():
    with pytest.warns(KubeMQWarning, match="Did you mean 'result_channel_prefix'"):
        backend_for("kubemq://", result_backend_transport_options={"result_chanel_prefix": "x"})


@pytest.mark.parametrize(
    ("layout", "meant"),
    [(" Shared ", "shared"), ("Per Task", "per-task"), ("per_task", "per-task"), ("", "auto")],
)
def test_the_layout_can_be_typed_loosely(writer, meant):
    assert writer._settings.result_layout == meant
