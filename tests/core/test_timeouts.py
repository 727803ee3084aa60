import asyncio

from _pawl_core.concurrency import AbortedError, Timeouts


async def outcome(timeouts, seconds, takes=60):
    try:
        return await timeouts.wait(asyncio.sleep(takes, "done"), seconds)
    except (TimeoutError, AbortedError) as error:
        assert asyncio.current_task().cancelling() == 0
        return type(error)


def test_each_wait_has_its_own_deadline_whichever_came_first():
    async def check():
        timeouts = Timeouts()
        long = asyncio.create_task(outcome(timeouts, 50))
        await asyncio.sleep(0)
        others = asyncio.gather(outcome(timeouts, 0.01), outcome(timeouts, 0.05), outcome(timeouts, 40, takes=0.1))
        assert await asyncio.wait_for(others, 20) == [TimeoutError, TimeoutError, "done"]
        assert not long.done()
        timeouts.abort_all()
        assert await long is AbortedError
        assert await outcome(timeouts, 0.01) is TimeoutError

    asyncio.run(check())


def test_a_deadline_ends_nothing_after_its_wait():
    async def check():
        timeouts = Timeouts()
        assert await outcome(timeouts, 0.05, takes=0) == "done"
        timeouts.abort_all()
        return await asyncio.sleep(0.1, "slept")

    assert asyncio.run(check()) == "slept"


def test_a_cancellation_from_outside_wins():
    async def check():
        timeouts = Timeouts()
        task = asyncio.create_task(outcome(timeouts, 50))
        await asyncio.sleep(0)
        timeouts.abort_all()
        task.cancel()
        await asyncio.wait([task])
        return task

    assert asyncio.run(check()).cancelled()
