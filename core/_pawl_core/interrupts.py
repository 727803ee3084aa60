"""Turns stop signals into KeyboardInterrupt, so that a process cleans up as it exits."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

# By then the finaliser has returned.
_RESEND_SECONDS = 0.2


def interrupt_on_sigterm(*others: signal.Signals) -> dict[signal.Signals, Any]:
    """Returns the handlers that it replaced."""
    sys.unraisablehook = partial(_resend_if_dropped, sys.unraisablehook)
    return {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, *others)}


def _resend_if_dropped(report: Callable[[Any], object], dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised while a finaliser runs, and the process would carry on."""
    if dropped.exc_type is KeyboardInterrupt:
        threading.Timer(_RESEND_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        report(dropped)
