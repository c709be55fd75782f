"""The caller's thread pool, and the barrier of a team: the threads that split the hidden units of the same rows.

A team's work is cut into one share per member, and a thread holds a set of shares. A thread that has waited too
long hands its shares to whoever arrives last, and leaves. So a team cannot deadlock however its threads are
scheduled, even one after another, and on a crowded machine it decays to serial speed instead of paying a time
slice per step.

The barrier is one word: the shares that have arrived, those that were handed over, and the round.
"""

import os
import sys
from collections.abc import Callable

from ..codegen.scalar import compare_and_swap, fetch_add, load_acquire, pause, store_release
from ..codegen.vector import inline

LARGEST_TEAM = 24
EVERYONE = (1 << LARGEST_TEAM) - 1
ROUND = 2 * LARGEST_TEAM  # bit position. No thread can be a whole round behind, so one bit is enough.


class Pool:
    """A C function `parallel_for(begin, end, grain, function, data)`, which calls `function(first, last, data)`.

    An OpenMP pool does not survive a fork: a child that entered it would wait for ever for the parent's threads. So
    there `address` is null if the parent may have started them: it `used` the pool, or it has several `threads`, and so
    any large operation of the pool's owner has.
    """

    def __init__(self, address: int, threads: Callable[[], int]) -> None:
        self.address, self.used, self._threads = address, False, threads
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        if self.used or self._threads() > 1:
            self.address = 0


@inline
def meet(barrier: int, team: int, shares: int, patience: int) -> tuple[int, int]:
    """Waits for the rest of the team. Takes and returns the shares held, a bit each, and the spins left to spend."""
    word = fetch_add(barrier, shares) + shares
    current = word >> ROUND
    if word & EVERYONE == (1 << team) - 1:
        store_release(barrier, (1 - current) << ROUND)
        return shares | (word >> LARGEST_TEAM) & EVERYONE, patience
    while word >> ROUND == current:
        waiting = word & EVERYONE != (1 << team) - 1  # once all have arrived, nobody would see the handover
        if patience <= 0 and waiting and compare_and_swap(barrier, word, word | shares << LARGEST_TEAM):
            return 0, 0
        pause()
        patience -= 1
        word = load_acquire(barrier)
    return shares, patience
