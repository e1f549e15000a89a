import pytest

from soak import schema


@pytest.mark.slow
def test_generated_requests_get_documented_answers_and_see_no_other_project():
    [result] = schema.run(quick=True)
    assert result.held, result.seen
