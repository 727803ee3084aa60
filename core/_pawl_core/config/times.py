"""Times and schedules, as people type them. A date that starts with its day or month is refused as ambiguous."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

from cronsim import CronSim, CronSimError

# As Unix seconds, anything smaller would be in 1973. It is more likely a date or a year with no dashes.
_EARLIEST = 10**8
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)(?: ago)?")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_INTERVAL = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])", re.IGNORECASE)


def parse_time(when: Any) -> Any:
    """Converts text to Unix seconds, and passes other values on. A time with no offset is local time."""
    if not isinstance(when, str):
        return when
    text = " ".join(when.lower().split())
    for read in (_age, _calendar, float):
        with suppress(ValueError, OverflowError):
            if (moment := read(text)) >= _EARLIEST:
                return moment
    raise ValueError(f'{when!r} is not a time such as "2031-05-17 14:00", an age such as "2h", or "now"')


def _age(text: str) -> float:
    if not (age := _AGE.fullmatch("0s" if text == "now" else text)):
        raise ValueError(text)
    return time.time() - float(age[1]) * _SECONDS[age[2][0]]


def _calendar(text: str) -> float:
    today = date.today()
    text = re.sub(r"^(?=\d\d?:)", "today ", text)
    text = text.replace("today", str(today)).replace("yesterday", str(today - timedelta(days=1)))
    text = re.sub(r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-", text)
    return datetime.fromisoformat(re.sub(r"(?<=[- t])\d(?!\d)", r"0\g<0>", text).upper()).timestamp()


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
