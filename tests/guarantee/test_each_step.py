"""The guarantee, step by step: whichever call fails, in whichever way, every task is still run.

A scene is first played with no fault, to learn its calls. It is then played again for each of its
steps with each of the four faults. The slow run also spoils a call when it recurs.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from pytest_kubemq import FakeKubeMQ
from tests.support.interposer import FAULTS

from .scenes import SCENES, taking
from .trial import play

#: Trials mostly wait, for a deadline or for a silence.
AT_ONCE = 4


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("occurrence", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: scene.__name__)
def test_no_fault_at_any_step_loses_a_task_or_repeats_one_more_than_once(
    own_broker, processes, scene, occurrence
):
    binary = None if isinstance(own_broker, FakeKubeMQ) else os.environ["KUBEMQ_SERVER_BIN"]
    play_scene = partial(play, binary, own_broker.profile, scene)
    plain = processes.submit(play_scene, (None, None)).result()
    assert set(plain.finished.values()) == {1}
    steps = [
        (name, number)
        for name, number in plain.steps
        if number == occurrence and (scene is taking or name in SCENES[scene])
    ]
    cases = [(step, fault) for step in steps for fault in FAULTS]
    struck = set()
    for case, outcome in zip(cases, processes.map(play_scene, cases), strict=True):
        assert sorted(outcome.finished) == outcome.sent, case
        assert max(outcome.finished.values()) <= 2, case
        assert max(outcome.delivered.values()) <= 3, case
        if case[0] in outcome.steps:
            struck.add((case[0][0], case[1]))
    if occurrence == 1:
        assert struck >= {(name, fault) for name in SCENES[scene] for fault in FAULTS}
