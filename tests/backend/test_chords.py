import pytest
from celery import chord, group
from celery.exceptions import ChordError


def test_two_workers_fire_the_body_once_without_polling(deployment, sig):
    workers = deployment.workers(2)
    result = chord([sig("echo", n) for n in range(40)], sig("collect")).delay()
    assert result.get(timeout=120) == list(range(40))
    for worker in workers:
        worker.stop()
        assert "chord_unlock[" not in worker.log
    deployment.wait_for_size(0)
    assert len(deployment.entries("body")) == 1


def test_chords_can_be_empty_nested_lazy_or_growing(deployment, sig, kubemq_broker):
    deployment.worker()

    def run(header):
        return chord(header, sig("collect"), app=deployment.app).delay().get(timeout=60)

    assert run([]) == []
    assert run(sig("echo", n) for n in range(3)) == [0, 1, 2]
    inner = chord([sig("echo", 1), sig("echo", 2)], sig("collect"))
    assert run([sig("echo", 0), inner]) == [0, [1, 2]]
    fanned_out = sig("echo", 1) | group([sig("add", 1), sig("add", 2)])
    assert run([fanned_out]) == [[2, 3]]
    assert run([sig("grow")]) in (["grown", "added"], ["added", "grown"])
    ours = [name for name in kubemq_broker.channels() if deployment.prefix in name]
    assert not any("_chord-" in name for name in ours)


def test_a_body_too_large_to_send_gets_an_error_that_names_the_limit(deployment, sig):
    deployment.configure(broker_transport_options={"max_send_size": 500_000})
    deployment.worker(pool="solo")
    result = chord([sig("inflate", 100_000) for _ in range(6)], sig("collect")).delay()
    with pytest.raises(ChordError, match=r"bytes is larger than max_send_size \(500000\)"):
        result.get(timeout=60)


def test_a_failed_member_fails_the_chord_and_calls_the_errback(deployment, sig):
    deployment.worker()
    body = sig("collect").on_error(sig("errback"))
    result = chord([sig("echo", 1), sig("fail", "broken")], body).delay()
    assert isinstance(result.get(timeout=60, propagate=False), ChordError)
    assert "broken" in str(result.result)
    assert [entry["key"] for entry in deployment.wait_for_count(1, "errback")] == [result.id]
    assert deployment.entries("body") == []


def test_a_member_whose_process_dies_fails_the_chord(deployment, sig):
    deployment.worker()
    result = chord([sig("echo", 1), sig("die")], sig("collect")).delay()
    with pytest.raises(ChordError, match="WorkerLostError"):
        result.get(timeout=60, follow_parents=False)


def test_a_chord_survives_a_worker_killed_in_its_header(deployment, sig, tmp_path):
    deployment.configure(task_acks_late=True)
    gate = tmp_path / "gate"
    first = deployment.worker()
    header = [sig("work", n, 0, str(gate) if n == 3 else None) for n in range(8)]
    result = chord(header, sig("collect")).delay()
    deployment.wait_for(lambda: 3 in deployment.ran("start") and len(deployment.ran()) >= 3)
    first.kill()
    gate.touch()
    second = deployment.worker()
    assert result.get(timeout=120) == list(range(8))
    second.stop()
    assert deployment.ran("start").count(3) == 2
    deployment.wait_for_size(0)
    assert len(deployment.entries("body")) == 1
