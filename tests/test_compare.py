import itertools
from types import SimpleNamespace

import pytest
import torch

from rnnfast import compare
from rnnfast.compare import OURS, WrongAnswer

TRUTH = torch.tensor([1.0, -2.0, 4.0], dtype=torch.float64)


@pytest.fixture
def clock(monkeypatch):
    """A pretend clock. `contender` makes a call that moves it on by the next of some durations."""
    clock = SimpleNamespace(now=0.0, calls=[])
    monkeypatch.setattr(compare, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def contender(name, durations):
        def run():
            clock.calls.append(name)
            clock.now += next(durations)

        return run

    def race(ours, theirs, seconds=0.5):
        return compare.race({OURS: contender(OURS, ours), "torch": contender("torch", theirs)}, seconds, "cpu")

    clock.race = race
    return clock


def test_compilation_and_outliers_stay_out_of_the_time(clock):
    times = clock.race(itertools.chain([10.0], itertools.cycle([0.003] * 19 + [1.0])), itertools.repeat(0.009))
    assert [each.seconds for each in times.values()] == pytest.approx([0.003, 0.009])


def test_contenders_take_turns_of_similar_length(clock):
    clock.race(itertools.repeat(0.003), itertools.repeat(0.009))
    turns = [(name, len(list(calls))) for name, calls in itertools.groupby(clock.calls)]
    assert turns[-10:] == [("torch", 3), (OURS, 7)] * 5


def test_a_slow_contender_takes_three_turns_after_its_warm_up(clock):
    clock.race(itertools.repeat(0.003), itertools.repeat(2.0))
    assert clock.calls.count("torch") == 2 + 3


def check(ours, theirs=TRUTH):
    answers = {OURS: {"output": TRUTH, "h": ours}, "torch": {"output": TRUTH, "h": theirs}}
    return compare.check(answers, {"output": TRUTH, "h": TRUTH}, 1e-4)


@pytest.mark.parametrize(
    "answer", [TRUTH + 1e-3, TRUTH * torch.tensor([1, torch.nan, 1]), TRUTH / 0, TRUTH[None]], ids=str
)
def test_a_wrong_answer_is_named(answer):
    with pytest.raises(WrongAnswer, match="rnnfast: h is off"):
        check(answer)


def test_a_wrong_peer_is_no_excuse():
    with pytest.raises(WrongAnswer, match="torch: h is off"):
        check(-TRUTH, -TRUTH)


def test_we_may_round_as_badly_as_the_peer():
    assert check(TRUTH + 2e-3, TRUTH + 2e-3)[OURS] == pytest.approx(2e-3 / 4)


def test_only_zeros_match_zeros():
    same, near = (compare.difference({"x": torch.tensor(got)}, {"x": torch.zeros(())}) for got in (0.0, 1e-30))
    assert same.error == 0
    assert near.error > 1


def test_float32_has_the_tolerance_of_tf32_only_where_that_is_allowed():
    assert compare.tolerance(torch.float32, "cuda:1") == compare.TOLERANCES["tf32"]
    assert compare.tolerance(torch.float32, "cpu") == compare.TOLERANCES[torch.float32]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert compare.tolerance(torch.float32, "cuda") == compare.TOLERANCES[torch.float32]


def test_a_bfloat16_twin_is_flattened_for_cudnn(monkeypatch):
    accepted, seen = torch.backends.cudnn.CUDNN_TENSOR_DTYPES, []
    before = set(accepted)
    ours, theirs = torch.nn.GRU(2, 3).bfloat16().eval(), torch.nn.GRU(2, 3)
    monkeypatch.setattr(torch.nn.GRU, "flatten_parameters", lambda layer: seen.append(torch.bfloat16 in accepted))
    theirs, exact = compare.twins(ours, theirs)
    assert any(seen)
    assert accepted == before
    assert not theirs.training
    assert torch.equal(theirs.weight_hh_l0, ours.weight_hh_l0)
    assert torch.equal(exact.weight_hh_l0, ours.weight_hh_l0.double())
