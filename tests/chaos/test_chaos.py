import pytest

from kubemq_celery_common.timings import timings

from .run import FAULTS, run


@pytest.mark.kubemq(only="fake", dead_take_seconds=3)
def test_a_short_chaos_run_loses_nothing_and_repeats_little(own_broker, tmp_path):
    timings.dead_take = 4
    outcome = run(own_broker, tmp_path, tasks=640, faults=len(FAULTS), seed=1, seconds=0.05)
    assert outcome.confirmed == 640
    assert (outcome.lost, outcome.stranded) == ([], 0)
    # Eleven times a worker loses its link, each time with two tasks running and two just ended.
    assert outcome.repeated <= 44
