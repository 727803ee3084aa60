import asyncio

from _pawl_core.concurrency import GivenUpError, Waits


async def outcome(waits, seconds, takes=60):
    try:
        return await waits.wait(asyncio.sleep(takes, "done"), seconds)
    except (TimeoutError, GivenUpError) as error:
        assert asyncio.current_task().cancelling() == 0
        return type(error)


def test_each_wait_has_its_own_deadline_whichever_came_first():
    async def check():
        waits = Waits()
        long = asyncio.create_task(outcome(waits, 50))
        await asyncio.sleep(0)
        others = asyncio.gather(outcome(waits, 0.01), outcome(waits, 0.05), outcome(waits, 40, takes=0.1))
        assert await asyncio.wait_for(others, 20) == [TimeoutError, TimeoutError, "done"]
        assert not long.done()
        waits.end_all()
        assert await long is GivenUpError
        assert await outcome(waits, 0.01) is TimeoutError

    asyncio.run(check())


def test_a_deadline_ends_nothing_after_its_wait():
    async def check():
        waits = Waits()
        assert await outcome(waits, 0.05, takes=0) == "done"
        waits.end_all()
        return await asyncio.sleep(0.1, "slept")

    assert asyncio.run(check()) == "slept"


def test_a_cancellation_from_outside_wins():
    async def check():
        waits = Waits()
        task = asyncio.create_task(outcome(waits, 50))
        await asyncio.sleep(0)
        waits.end_all()
        task.cancel()
        await asyncio.wait([task])
        return task

    assert asyncio.run(check()).cancelled()
