import pytest

from pytest_kubemq._modes import read_mode
from pytest_kubemq._settings import Settings, UnsupportedSetting


def test_settings_are_read_as_people_type_them():
    typed = {"max_delay_seconds": " 30 ", "channel_management": "Yes", "token": None}
    assert Settings.read(typed) == Settings(max_delay_seconds=30, channel_management=True)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"max_delay": 1}, "unknown KubeMQ setting 'max_delay'; try max_delay_seconds"),
        ({"tls": True}, "unknown KubeMQ setting 'tls'; try tls_cert_file"),
        ({"max_delay_seconds": "soon"}, "max_delay_seconds must be a whole number .* not 'soon'"),
        ({"max_delay_seconds": True}, "max_delay_seconds must be a whole number"),
        ({"retention_seconds": 0}, "retention_seconds must be more than 0 seconds"),
        ({"transaction_timeout": "nan"}, "transaction_timeout must be a number of seconds"),
        ({"profile": "next"}, "profile must be community or current, not 'next'"),
        ({"token": " "}, "token must be some text"),
        ({"tls_cert_file": "missing.pem"}, "tls_cert_file must be an existing file"),
        ({"tls_cert_file": __file__}, "tls_cert_file and tls_key_file must be given together"),
        ({"tls_ca_file": __file__}, "tls_ca_file needs tls_cert_file"),
        ({"mutual_tls": True}, "mutual_tls needs tls_ca_file"),
    ],
)
def test_a_bad_setting_is_named(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        Settings.read(given)


def test_a_real_server_gets_only_the_changed_settings_in_its_own_units():
    settings = Settings.read({"retention_seconds": 120, "max_delay_seconds": 43200})
    assert settings.server_environment() == {"STORE_MAX_RETENTION": "2"}


def test_a_profile_changes_defaults_and_both_images_are_told_the_size():
    settings = Settings.read({"profile": "current", "max_number_of_messages": 7})
    assert settings.server_environment() == {
        "QUEUE_MAX_NUMBER_OF_MESSAGES": "7",
        "GRPC_BODY_LIMIT": "4194304",
        "CONNECTORS_GRPC_BODY_LIMIT": "4194304",
    }


@pytest.mark.parametrize("given", [{"retention_seconds": 90}, {"token": "secret"}])
def test_a_real_server_cannot_have_every_setting(given):
    with pytest.raises(UnsupportedSetting, match=next(iter(given))):
        Settings.read(given).server_environment()


@pytest.mark.parametrize(
    ("typed", "mode"),
    [
        (" Fake ", "fake"),
        ("CONTAINER", "container"),
        (" Broker:50001", "broker:50001"),
        ("KUBEMQ://broker/", "broker:50000"),
        ("[::1]:50001", "[::1]:50001"),
    ],
)
def test_a_mode_is_read_as_people_type_it(typed, mode):
    assert read_mode(typed) == mode


@pytest.mark.parametrize("typed", ["fak", "host:port", "host:70000", ":1", "amqp://a:1", "a@b:1"])
def test_a_bad_mode_is_named(typed):
    with pytest.raises(ValueError, match=f"HOST:PORT, not '{typed}'"):
        read_mode(typed)
