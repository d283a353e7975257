from .run import run


def test_a_short_chaos_run_loses_nothing_and_repeats_little(own_broker, tmp_path):
    outcome = run(own_broker, tmp_path, tasks=450, faults=6, seed=1)
    assert outcome.confirmed == 450
    assert (outcome.lost, outcome.stranded) == ([], 0)
    assert outcome.repeated <= outcome.allowed
