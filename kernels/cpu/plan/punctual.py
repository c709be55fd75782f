"""Keeps a served frame from waiting for a thread that is asleep, or whose core another process has.

The pool returns only when every thread has, so a call of some microseconds can take a whole time slice. No model of the
processor can foresee that, so each call is timed.
"""

from time import perf_counter

from .launch import Launcher

FIRST_ALONE = 3  # calls, which measure one thread
GAIN_SHARE = 1 / 8  # of the time that threads save, for a late frame matters more than an early one
RETRY_SHARE = 1 / 200  # of the time, at most, that goes on finding out that the threads are still late
MOST_CREDIT, MOST_DEBT = 2e-3, 10e-3  # in seconds


class Punctual:
    """Chooses between two launchers with the same results. Threads are used while they have saved more than they lost.

    Python threads may share it, since a lost update only moves the choice.
    """

    def __init__(self, alone: Launcher, threaded: Launcher) -> None:
        self._alone, self._threaded = alone, threaded
        self._seconds_alone, self._credit, self._calls_alone = float("inf"), 0.0, 0

    def launch(self, *words: float) -> None:
        start = perf_counter()
        if self._credit < 0 or self._calls_alone < FIRST_ALONE:
            self._alone(*words)
            self._calls_alone += 1
            self._seconds_alone = min(perf_counter() - start, 1.1 * self._seconds_alone)
            self._credit += RETRY_SHARE * self._seconds_alone
        else:
            self._threaded(*words)
            saved = self._seconds_alone - (perf_counter() - start)
            if saved < 0:
                self._credit = max(self._credit + saved, -MOST_DEBT)
            elif self._credit < MOST_CREDIT:
                self._credit += GAIN_SHARE * saved
