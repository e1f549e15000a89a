from soak import histories


def test_generated_histories_keep_the_rules_and_catch_each_broken_one():
    assert [result for result in histories.run(quick=True) if not result.held] == []


def test_approvals_in_one_instant_still_have_an_order():
    assert histories.first_fault([1486, 2931]) is None
