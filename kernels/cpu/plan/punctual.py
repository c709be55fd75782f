"""Keeps a served frame from waiting for a thread that is asleep, or whose core another process has.

The pool returns only when every thread has, so a call of some microseconds can take a whole time slice. No model of the
processor can foresee that, so each call is timed.
"""

from time import perf_counter

from .launch import Launcher

FIRST_ALONE = 3  # calls, which measure one thread
GAIN_SHARE = 1 / 4  # of the time that threads save, up to the call's own: a late frame matters more than an early one
GRACE = 0.012  # seconds that threads may lose. The first calls after a pause have to wake them, which can take a slice
MOST_LOST = GRACE / 4  # by one call, so that it takes several late ones to stop them
REST = 200 * GRACE  # seconds of work on one thread, before the others are tried again


class Punctual:
    """Chooses between two launchers with the same results. Threads are used while they save more than they lose.

    Python threads may share it, since a lost update only moves the choice.
    """

    def __init__(self, alone: Launcher, threaded: Launcher) -> None:
        self._alone, self._threaded = alone, threaded
        self._seconds_alone, self._calls_alone, self._credit, self._rest = float("inf"), 0, GRACE, 0.0

    def launch(self, *words: float) -> None:
        start = perf_counter()
        if self._rest > 0 or self._calls_alone < FIRST_ALONE:
            self._alone(*words)
            self._seconds_alone = min(perf_counter() - start, 1.1 * self._seconds_alone)
            self._calls_alone += 1
            self._rest -= self._seconds_alone
        else:
            self._threaded(*words)
            seconds = perf_counter() - start
            saved = self._seconds_alone - seconds
            change = GAIN_SHARE * min(saved, seconds) if saved > 0 else max(saved, -MOST_LOST)
            self._credit = min(GRACE, self._credit + change)
            if self._credit < 0:
                self._credit, self._rest = GRACE, REST
