"""Random histories in seeded parts, so that several workers can share one long test."""

import pytest
from hypothesis import seed, settings
from hypothesis.stateful import run_state_machine_as_test

PARTS = 5


def in_parts(quick, slow):
    """Parametrize a test by `part` and `histories`. Part 0 is quick, and the others are slow."""
    assert slow % PARTS == 0
    slow_parts = [
        pytest.param(part, slow // PARTS, marks=pytest.mark.slow) for part in range(1, PARTS + 1)
    ]
    return pytest.mark.parametrize(("part", "histories"), [(0, quick), *slow_parts])


def run_histories(machine, part, histories, steps):
    """Run a state machine. The number of the part is the seed, so each part has other histories."""

    @seed(part)
    def start():
        return machine()

    options = settings(max_examples=histories, stateful_step_count=steps)
    run_state_machine_as_test(start, settings=options)
