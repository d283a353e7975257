"""KubeMQProcess, with a script in the server's place. The conformance suite runs the real one."""

import json
import os
import socket
import sys

import pytest

from pytest_kubemq import BrokerError, KubeMQProcess

SERVER = """
import json, os, pathlib, signal, sys
from pytest_kubemq import FakeKubeMQ

store = pathlib.Path("store")
run = {"argv": sys.argv[1:], "pid": os.getpid(), "cwd": os.getcwd(), "found": store.exists()}
run["delay"] = os.environ.get("QUEUE_MAX_DELAY_SECONDS")
run["ports"] = [os.environ[name + "_PORT"] for name in ("GRPC", "REST", "API")]
store.touch()
pathlib.Path(sys.argv[0] + ".json").write_text(json.dumps(run))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with FakeKubeMQ(os.environ["GRPC_PORT"]):
    signal.sigwait([signal.SIGTERM])
    pathlib.Path(sys.argv[0] + ".terminated").touch()
"""


def script(folder, source):
    (folder / "server.py").write_text(source)
    path = folder / "server"
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{python_path}" exec "{sys.executable}" "$0.py" "$@"\n')
    path.chmod(0o755)
    return path


def test_it_runs_the_binary_and_cleans_up_after_it(tmp_path):
    with KubeMQProcess(script(tmp_path, SERVER), max_delay_seconds="5") as broker:
        run = json.loads((tmp_path / "server.py.json").read_text())
        assert broker.url == f"kubemq://127.0.0.1:{run['ports'][0]}"
        assert broker.channels() == []
    assert (run["argv"], run["delay"], len(set(run["ports"]))) == (["server"], "5", 3)
    assert not os.path.exists(run["cwd"])
    with pytest.raises(ProcessLookupError):
        os.kill(run["pid"], 0)


@pytest.mark.parametrize(("keep_data", "kill"), [(True, False), (False, True)])
def test_a_restart_keeps_the_ports_and_may_keep_the_data(tmp_path, keep_data, kill):
    with KubeMQProcess(script(tmp_path, SERVER)) as broker:
        first = json.loads((tmp_path / "server.py.json").read_text())
        broker.restart(keep_data, kill)
        second = json.loads((tmp_path / "server.py.json").read_text())
    assert (second["ports"], second["found"]) == (first["ports"], keep_data)
    assert (tmp_path / "server.py.terminated").exists() != kill


def test_a_server_that_exits_is_reported_with_its_last_words(tmp_path):
    broker = KubeMQProcess(script(tmp_path, "print('no licence'); raise SystemExit(3)"))
    with pytest.raises(BrokerError, match="exited with status 3\nno licence"):
        broker.start()


def test_a_server_that_lost_the_race_for_a_port_is_started_again(tmp_path):
    unlucky = """
import os, sys
if not os.path.exists(sys.argv[0] + ".tried"):
    open(sys.argv[0] + ".tried", "w").close()
    sys.exit("bind: address already in use")
"""
    with KubeMQProcess(script(tmp_path, unlucky + SERVER)) as broker:
        assert broker.channels() == []
    with pytest.raises(BrokerError, match="address already in use"):
        KubeMQProcess(script(tmp_path, "raise SystemExit('address already in use')")).start()


def test_a_new_server_whose_port_has_been_taken_gets_another(tmp_path):
    binding = """
import os, socket, sys
if not socket.socket().connect_ex(("127.0.0.1", int(os.environ["GRPC_PORT"]))):
    sys.exit("bind: address already in use")
"""
    broker = KubeMQProcess(script(tmp_path, binding + SERVER))
    taken = int(broker.address.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", taken)), broker:
        assert broker.channels() == [] and not broker.address.endswith(f":{taken}")


def test_a_missing_binary_is_named(tmp_path):
    with pytest.raises(BrokerError, match="missing' is not an executable file"):
        KubeMQProcess(tmp_path / "missing")
