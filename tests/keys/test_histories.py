import pytest

from soak import histories, previews

each_trial = pytest.mark.parametrize("trial", [histories, previews], ids=["histories", "previews"])


@each_trial
def test_a_generated_trial_holds(trial):
    as_written = next(trial.run(quick=True))
    assert as_written.held, as_written


@pytest.mark.slow
@pytest.mark.timeout(1500)
@each_trial
def test_it_catches_each_fault_put_into_the_code(trial):
    _, with_faults = trial.run(quick=True)
    assert with_faults.held, with_faults


@pytest.mark.parametrize(
    "seed", [1975, 4478], ids=["a late key after an approval", "an outage ahead of the clock"]
)
def test_a_history_that_once_failed(seed):
    assert histories.first_fault([seed]) is None


def test_a_proven_key_that_is_late_for_another_source_stays_out_of_it():
    assert histories.first_fault([568], previews.Previewing) is None
