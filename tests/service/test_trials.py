"""The short form of each trial that `make soak` runs with real processes."""

import pytest

from soak import kills, outages, replicas, values


@pytest.mark.parametrize(
    "trial",
    [values, *(pytest.param(each, marks=pytest.mark.slow) for each in (kills, outages, replicas))],
    ids=lambda trial: trial.__name__,
)
def test_the_trial_holds(trial):
    results = list(trial.run(quick=True))
    assert results
    assert [result for result in results if not result.held] == []
