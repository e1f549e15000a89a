"""A wait that asks to be woken is, on the event loop that the broker uses."""

import asyncio

import pytest
import uvloop

from broker.waits.one_vm import VmWait


# uvloop runs a callback that is due within a millisecond without a timer.
@pytest.mark.parametrize("delays", [[0.0001], [0.0001, 0.0001], [600, 0.01], [0.01, 600]])
def test_a_wait_is_woken_at_the_soonest_time_asked_for(delays):
    async def sleep_twice():
        wait = VmWait(request=None, judging=None)
        for _ in range(2):
            wait.woken.clear()
            for seconds in delays:
                wait.wake_in(seconds)
            assert not wait.woken.is_set()
            assert await asyncio.wait_for(wait.woken.wait(), 60)

    uvloop.run(sleep_twice())
