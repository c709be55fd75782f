import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.harness import measure
from benchmarks.harness.measure import Contender, Contest, Ran, WrongAnswer
from benchmarks.harness.results import OURS
from tests.benchmarks.planted import Planted

TRUTH = torch.tensor([1.0, -2.0, 4.0], dtype=torch.float64)


@pytest.fixture
def race(monkeypatch):
    """Measures two contenders on a pretend clock, which each call moves on by the next of its durations."""
    clock = SimpleNamespace(now=0.0, calls=[])
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def contender(name, durations, answer):
        def run():
            clock.calls.append(name)
            clock.now += next(durations)

        return Contender(Ran(name), run, lambda: {"output": TRUTH, "h": answer})

    def start(ours=TRUTH, theirs=TRUTH, durations=None):
        contenders = {
            OURS: contender(OURS, durations or itertools.repeat(0.003), ours),
            "torch": contender("torch", itertools.repeat(0.009), theirs),
        }
        contest = Contest(contenders, lambda: {"output": TRUTH, "h": TRUTH})
        return measure.measure(SimpleNamespace(label=Planted().label, device="cpu", contest=lambda: contest), 0.5)

    return SimpleNamespace(start=start, calls=clock.calls)


def test_compilation_and_outliers_stay_out_of_the_time(race):
    row = race.start(durations=itertools.chain([10.0], itertools.cycle([0.003] * 19 + [1.0])))
    assert row.entries[OURS].ms == pytest.approx(3)
    assert row.speedup("torch") == pytest.approx(3)


def test_contenders_take_turns_of_similar_length(race):
    race.start()
    turns = [(name, len(list(calls))) for name, calls in itertools.groupby(race.calls)]
    assert turns[-10:] == [("torch", 3), (OURS, 7)] * 5


@pytest.mark.parametrize(
    "answer", [TRUTH + 1e-3, TRUTH * torch.tensor([1, torch.nan, 1]), TRUTH / 0, TRUTH[None]], ids=str
)
def test_a_wrong_answer_is_never_timed(race, answer):
    with pytest.raises(WrongAnswer, match="rnnfast: h is off"):
        race.start(ours=answer)
    assert not race.calls


def test_a_wrong_peer_is_no_excuse(race):
    with pytest.raises(WrongAnswer, match="torch: h is off"):
        race.start(ours=-TRUTH, theirs=-TRUTH)


def test_we_may_round_as_badly_as_the_peer(race):
    row = race.start(ours=TRUTH + 2e-3, theirs=TRUTH + 2e-3)
    assert row.entries[OURS].error == pytest.approx(2e-3 / 4)
