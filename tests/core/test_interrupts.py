import subprocess
import sys

STOPPED_IN_A_FINALISER = """
import signal, time
from _pawl_core import interrupt_on_sigterm

class Stopped:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

class Faulty:
    def __del__(self):
        raise ValueError("still reported")

interrupt_on_sigterm()
try:
    Faulty()
    Stopped()
    time.sleep(20)
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_that_arrives_during_a_finaliser_is_not_lost():
    result = subprocess.run([sys.executable, "-c", STOPPED_IN_A_FINALISER], capture_output=True, text=True)
    assert result.stdout == "stopped\n"
    assert "still reported" in result.stderr
