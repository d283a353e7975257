import random
import ssl
from datetime import timedelta
from urllib.parse import quote

import pytest

from kubemq_celery_common import ConfigurationError, KubeMQWarning
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.settings import Settings


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


def read(url="kubemq://host", use_ssl=None, **options):
    return Settings.read(url, options, use_ssl)


@pytest.mark.parametrize(
    ("url", "address", "tls", "token"),
    [
        ("kubemq://host", "host:50000", False, ""),
        ("  KUBEMQ://Host:1/ ", "host:1", False, ""),
        ("kubemq://", "localhost:50000", False, ""),
        ("kubemq://[::1]:7//", "[::1]:7", False, ""),
        ("kubemq+tls://:a%2Fb%40c@host", "host:50000", True, "a/b@c"),
        ("tls://user:token@host:2", "host:2", True, "token"),
    ],
)
def test_urls_as_people_type_them(url, address, tls, token):
    settings = read(url)
    assert (settings.address, settings.tls_enabled, settings.auth_token) == (address, tls, token)


def test_any_token_survives_a_url_and_is_never_shown():
    rng = random.Random(2)
    for _ in range(500):
        token = "Zq" + "".join(rng.choices("aB9:/?#[]@%+=;&", k=rng.randint(1, 20)))
        settings = read(f"kubemq://:{quote(token, safe='')}@host")
        assert settings.auth_token == token
        assert "Zq" not in repr(settings) + settings.masked_url()
        try:
            unescaped = read(f"kubemq://:{token}@host")
        except ConfigurationError as error:
            assert "Zq" not in str(error)
        else:
            assert unescaped.address == "host:50000"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("host:50000", "must start with"),
        ("redis://host", "scheme"),
        ("kubemq+ssl://host", "scheme"),
        ("kubemq://host:port", "port"),
        ("kubemq://host:70000", "port"),
        ("kubemq://::1", "brackets"),
        ("kubemq://host/a/b", "the path is the namespace.*'a/b'"),
        ("kubemq://host/prod.eu", "the path is the namespace"),
        ("kubemq://host?a=1", "query"),
        ("kubemq://token@host", "after a colon"),
        ("kubemq://my host", "host name"),
    ],
)
def test_a_bad_url_is_named(url, cause):
    with pytest.raises(ConfigurationError, match=cause):
        read(url)


def test_options_as_text_equal_clean_ones():
    typed = {" TLS_Enabled ": " True", "connection_timeout": "30", "max_send_size": " 1024 "}
    clean = read(tls_enabled=True, connection_timeout=timedelta(seconds=30), max_send_size=1024)
    assert read(**typed, tls_ca_file="", auth_token=None) == clean


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tls_enabled", "perhaps"),
        ("connection_timeout", 0),
        ("connection_timeout", "nan"),
        ("max_send_size", 1.5),
        ("max_send_size", True),
        ("tls_ca_file", "no-such-file.pem"),
        ("tls_cert_file", __file__),
        ("auth_token", "line\nbreak"),
    ],
)
def test_a_bad_value_names_its_option(name, value):
    with pytest.raises(ConfigurationError, match=name):
        read(**{name: value})


def test_a_misspelt_option_gets_one_warning_with_a_suggestion():
    with pytest.warns(KubeMQWarning, match="'auth_tokn'.*'auth_token'") as caught:
        read(auth_tokn="x")
        read(auth_tokn="x")
    assert len(caught) == 1


def test_any_sign_of_tls_turns_it_on_and_nothing_turns_it_off():
    assert read(tls_ca_file=__file__).tls_enabled
    assert read(use_ssl=True).tls_enabled
    assert read(use_ssl={"ssl_ca_certs": __file__}).tls_ca_file == __file__
    with pytest.warns(KubeMQWarning, match="always verifies"):
        assert read(use_ssl={"cert_reqs": ssl.CERT_NONE}).tls_enabled
    with pytest.raises(ConfigurationError, match="tls_enabled"):
        read("kubemq+tls://host", tls_enabled=False)


@pytest.mark.parametrize(("typed", "namespace"), [(" Prod ", "prod"), (0, "0"), ("", "")])
def test_a_namespace_is_read_as_typed(typed, namespace):
    assert Settings.read("kubemq://", {"Namespace": typed}).namespace == namespace


@pytest.mark.parametrize("typed", ["a.b", "a b", "prod:", "x" * 65, True, ["a"]])
def test_a_namespace_that_could_collide_is_refused(typed):
    with pytest.raises(ConfigurationError, match="'namespace' must be at most 64"):
        Settings.read("kubemq://", {"namespace": typed})


@pytest.mark.parametrize(
    ("path", "namespace"),
    [("/production", "production"), ("//Prod/ ", "prod"), ("/0", "0"), ("//", ""), ("/%2F", "")],
)
def test_the_path_of_a_url_is_its_namespace(path, namespace):
    settings = read(f"kubemq://:token@host:1{path}")
    assert settings == read("kubemq://:token@host:1", namespace=namespace)
    assert read(settings.masked_url("token")) == settings


def test_a_url_and_an_option_must_agree_on_the_namespace():
    assert read("kubemq://host/prod", namespace=" Prod").namespace == "prod"
    assert read("kubemq://host/prod", namespace="").namespace == "prod"
    with pytest.raises(ConfigurationError, match=r"URL gives the namespace 'prod'.* is 'staging'"):
        read("kubemq://host/prod", namespace="staging")


def test_a_token_that_notepad_saved_is_read(tmp_path):
    (path := tmp_path / "token").write_text("secret\r\n", encoding="utf-8-sig")
    assert read(auth_token_file=path).token() == "secret"
    assert read(auth_token=path.read_text("utf-8")).token() == "secret"

    path.write_text("secret", encoding="utf-16")
    with pytest.raises(ConfigurationError, match=r"in auth_token_file .* saved as UTF-8"):
        read(auth_token_file=path).token()
