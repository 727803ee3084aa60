"""When the learner runs: at an interval, on a cron line, or only on request."""

import re
from datetime import datetime

from cronsim import CronSim, CronSimError

_INTERVAL = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def interval_seconds(text: str) -> float:
    if not (interval := _INTERVAL.fullmatch(text)) or not float(interval[1]):
        raise ValueError(f'{text!r} is not an interval such as "12h" or "90d"')
    return float(interval[1]) * _SECONDS[interval[2].lower()]


def next_run(schedule: str, after: float) -> float:
    """Times are Unix seconds. A cron line is read in the machine's time zone."""
    if schedule == "manual":
        return float("inf")
    if _INTERVAL.fullmatch(schedule):
        return after + interval_seconds(schedule)
    return next(CronSim(schedule, datetime.fromtimestamp(after))).timestamp()


def check_schedule(schedule: str) -> str:
    now = datetime.now().timestamp()
    try:
        if next_run(schedule, now) > now:
            return schedule
    except (CronSimError, StopIteration, ValueError):
        pass
    raise ValueError(f'{schedule!r} is not an interval such as "15m", a cron line such as "0 3 * * *", or "manual"')
