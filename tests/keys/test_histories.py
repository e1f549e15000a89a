import pytest

from soak import histories, previews

each_trial = pytest.mark.parametrize("trial", [histories, previews], ids=["histories", "previews"])


@each_trial
def test_a_generated_trial_holds(trial):
    as_written = next(trial.run(quick=True))
    assert as_written.held, as_written


@pytest.mark.slow
@pytest.mark.timeout(900)
@each_trial
def test_it_catches_each_fault_put_into_the_code(trial):
    _, with_faults = trial.run(quick=True)
    assert with_faults.held, with_faults
