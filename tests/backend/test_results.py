import os
import secrets

import pytest
from celery import group, states
from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu.exceptions import EncodeError


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_results_come_back_from_each_pool(deployment, sig, pool):
    deployment.worker(pool=pool)
    assert deployment.send("add", 4, 6).get(timeout=60) == 10
    sums = group(sig("add", n, n) for n in range(20))
    assert sums.delay().get(timeout=60) == list(range(0, 40, 2))
    chord = group([sig("add", 1, 1), sig("add", 2, 2)]) | sig("collect")
    assert chord.delay().get(timeout=60) == [2, 4]


def test_states_follow_a_task_from_one_worker_to_another(deployment, tmp_path):
    deployment.worker(pool="solo")
    result = deployment.send("stages", str(tmp_path), deployment.name("second"))
    seen = []

    def reaches(state):
        deployment.wait_for(lambda: seen.append(result.state) or seen[-1] == state)

    reaches(states.STARTED)
    seen.clear()
    (tmp_path / "started").touch()
    reaches("PROGRESS")
    assert result.info == {"done": 1}
    (tmp_path / "progress").touch()
    reaches(states.RETRY)
    second = deployment.worker("-Q", deployment.name("second"), pool="solo")
    reaches(states.STARTED)
    (tmp_path / "retried").touch()
    assert result.get(timeout=60) == second.name
    assert states.PENDING not in seen


def test_every_kind_of_failure_reaches_the_caller(deployment):
    deployment.worker()
    failed = deployment.send("fail", "broken")
    with pytest.raises(KeyError, match="broken"):
        failed.get(timeout=60)
    assert "raise KeyError(message)" in failed.traceback
    with pytest.raises(EncodeError, match="max_result_size"):
        deployment.send("inflate", 48 * 2**20).get(timeout=60)
    with pytest.raises(TaskRevokedError):
        deployment.send("add", 1, 1, expires=-1).get(timeout=60)
    with pytest.raises(WorkerLostError):
        deployment.send("die").get(timeout=60)


@pytest.mark.kubemq(max_message_bytes=100 * 2**20)
def test_six_megabytes_go_there_and_back(deployment):
    deployment.worker(pool="solo")
    value = secrets.token_hex(3 * 2**20)
    assert deployment.send("echo", value).get(timeout=60) == value


def test_each_fresh_child_stores_its_result(deployment):
    worker = deployment.worker(worker_max_tasks_per_child=1)
    results = [deployment.send("add", n, 1) for n in range(6)]
    assert [result.get(timeout=120) for result in results] == list(range(1, 7))
    assert "Traceback" not in worker.log


def test_the_backend_works_beside_another_broker(deployment, sig, tmp_path):
    folders = ["data_folder_in", "data_folder_out", "control_folder"]
    os.mkdir(spool := str(tmp_path / "spool"))
    deployment.configure(
        broker_url="filesystem://",
        broker_transport_options={**dict.fromkeys(folders, spool), "polling_interval": 0.05},
        worker_enable_remote_control=False,
    )
    deployment.worker("--without-gossip", pool="solo")
    chord = group([sig("add", 1, 1), sig("add", 2, 2)]) | sig("collect")
    assert chord.delay().get(timeout=60) == [2, 4]


@pytest.mark.kubemq(only="fake", token="s3cr3t-t0ken")
def test_the_backends_token_is_never_shown(deployment, kubemq_address):
    url = f"kubemq://:s3cr3t-t0ken@{kubemq_address}"
    deployment.configure(broker_url=url, result_backend=url)
    worker = deployment.worker("-l", "debug", pool="solo")
    assert deployment.send("add", 4, 6).get(timeout=60) == 10
    conf = str(deployment.app.control.inspect(timeout=30, limit=1).conf())
    for output in (conf, deployment.run("report")[1]):
        assert "result_backend" in output
        assert "s3cr3t-t0ken" not in output
    assert "s3cr3t-t0ken" not in worker.log


@pytest.mark.kubemq(only="fake")
def test_doctor_writes_a_result_and_leaves_neither_it_nor_a_channel_for_it(
    deployment, kubemq_broker
):
    options = {"result_channel_prefix": deployment.name("result-"), "result_layout": "per-task"}
    deployment.configure(result_backend_transport_options=options)
    status, output = deployment.run("kubemq", "doctor")
    assert status == 0, output
    entries = [each for each in kubemq_broker.waiting() if each.metadata == "celery-entry/1"]
    assert [each.tags["kind"] for each in entries] == ["value", "erased"]
    assert deployment.app.backend.get(entries[0].tags["key"]) is None
    assert all("_log_" in name for name in kubemq_broker.channels() if "result-" in name)
