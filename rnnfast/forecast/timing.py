"""The time of a training step on the fused kernels, beside the same network on torch's operations."""

from typing import NamedTuple

from rnnfast import compare
from rnnfast.forecast.data.frames import Data
from rnnfast.forecast.forecaster import Forecaster
from rnnfast.forecast.model.train import Trainer, seeded


class StepTimes(NamedTuple):
    """Median seconds per step, and the largest relative difference in the first step's loss and gradients."""

    rnnfast: float
    torch: float
    difference: float


def matched_trainers(model: Forecaster, data: Data) -> tuple[Trainer, Trainer, float]:
    """Trainers on our layers and on torch's, with the same weights, after one step on the same windows and masks.

    Also returns how far that step's results differ, and raises if they do not agree.
    """
    ours, theirs = model.trainer(data), model.trainer(data, fused=False)
    theirs.network.load_state_dict(ours.network.state_dict())
    answers = []
    for trainer in ours, theirs:
        with seeded(ours.settings):
            loss = trainer.step()
        gradients = {name: p.grad for name, p in trainer.network.named_parameters() if p.grad is not None}
        answers.append({"the loss": loss} | {f"the gradient of {name}": each for name, each in gradients.items()})
    error, tensor = compare.difference(*answers)
    if error > compare.SLACK * compare.tolerance(loss.dtype, loss.device):  # neither side is exact
        raise compare.WrongAnswer(
            f"in a training step on rnnfast's layers, {tensor} differs by {error:.1e} from torch's"
        )
    return ours, theirs, error


def time_steps(model: Forecaster, data: Data, *, seconds: float = 3) -> StepTimes:
    """Times whole steps, from gathering windows to the optimiser."""
    ours, theirs, difference = matched_trainers(model, data)
    with seeded(ours.settings):
        times = compare.race({"ours": ours.step, "torch": theirs.step}, seconds, ours.device)
    return StepTimes(times["ours"].seconds, times["torch"].seconds, difference)
