"""Which slots of the week are usually open: one rule for weekdays, office hours and trading hours."""

import numpy as np

RARE = 5  # a slot is closed if it has a value this many times less often than the open ones
FALSE_ALARM = 0.05  # the chance that values missing at random close some slot
LATELY = 4  # weeks. A slot with a value in all but one of them has opened, whatever came before
MOST_STRAYS = 0.1  # the share of values that may fall in closed slots


def open_slots(slots: np.ndarray, per_day: int) -> str:
    """A "1" or "0" for each slot of the week, Monday first, or "" if all are open.

    `slots` are the sorted, distinct slots that have a value, counted from a Monday's first. The evidence is pooled by
    weekday, then by time of day, so that a few days show the hours, and last taken slot by slot, for a short Saturday.
    """
    days_seen, day_chances = _tally(np.unique(slots // per_day), 7)
    closed_days = _closed(days_seen, day_chances)
    if day_chances[5:].all() and not days_seen[5:].any() and (days_seen == day_chances)[:5].all():
        closed_days[5:] = True  # one whole weekend, when nothing else is absent, is no accident

    seen, chances = (count.reshape(7, per_day) for count in _tally(slots, 7 * per_day))
    is_open = np.repeat(~closed_days[:, None], per_day, axis=1)
    if per_day > 1:
        hours_seen, hour_chances = ((count * is_open).sum(axis=0) for count in (seen, chances))
        all_alike = hours_seen.max() > 1 and len(np.unique(hours_seen)) == 2  # so one whole night is no accident either
        is_open &= ~(_closed(hours_seen, hour_chances) | (all_alike & (hours_seen == 0)))
        is_open &= ~_closed(seen * is_open, chances * is_open)
    lately = np.bincount(slots[slots > slots[-1] - LATELY * seen.size] % seen.size, minlength=seen.size)
    is_open |= lately.reshape(seen.shape) >= LATELY - 1
    if is_open.all() or seen[~is_open].sum() > MOST_STRAYS * len(slots):
        return ""
    return np.where(is_open, b"1", b"0").tobytes().decode()


def _tally(slots: np.ndarray, cycle: int) -> tuple[np.ndarray, np.ndarray]:
    """For each place in a cycle, how often it has a value, and how often it came round."""
    places = np.arange(cycle)
    chances = (slots[-1] - places) // cycle - (slots[0] - 1 - places) // cycle
    return np.bincount(slots % cycle, minlength=cycle), chances


def _closed(seen: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The places that were empty again and again, and more often than the gaps elsewhere explain."""
    usual = ((seen * (seen - 1)).sum() + 0.5) / ((seen * (chances - 1)).sum() + 1)  # if open once, open another time
    missed, tries = chances - seen, chances.clip(1)
    # Chernoff's bound on the binomial tail: so few values have a chance of at most exp(-surprise).
    surprise = sum(n * np.log(n.clip(1) / (tries * rate)) for n, rate in ((seen, usual), (missed, 1 - usual)))
    rare = RARE * seen <= chances * usual + 2  # the 2 lets one stray row in four weeks pass
    return rare & (missed >= 2) & (surprise > np.log(np.count_nonzero(chances) / FALSE_ALARM))
