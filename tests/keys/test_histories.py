from soak import histories


def test_generated_histories_keep_the_rules_and_catch_each_broken_one():
    as_written, with_rules_broken = histories.run(quick=True)
    assert as_written.held, as_written
    assert with_rules_broken.held, with_rules_broken
