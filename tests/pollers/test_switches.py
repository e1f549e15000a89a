import pytest

from broker.emulator import SWITCHES
from soak import switches


@pytest.mark.slow
def test_the_results_are_the_same_however_compute_behaves_where_it_is_unverified():
    combinations = switches.combinations(quick=True)
    tried = {pair for combination in combinations for pair in combination.items()}
    assert tried == {(name, value) for name, values in SWITCHES.items() for value in values}
    [result] = switches.run(quick=True)
    assert (result.held, result.seen) == (True, f"the same results in {len(combinations)} runs")
