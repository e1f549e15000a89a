import pytest

from soak import histories, previews


@pytest.mark.parametrize("trial", [histories, previews], ids=["histories", "previews"])
def test_a_generated_trial_holds_and_catches_each_fault_put_into_the_code(trial):
    as_written, with_faults = trial.run(quick=True)
    assert as_written.held, as_written
    assert with_faults.held, with_faults
