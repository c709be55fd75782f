"""The way from one of our classes back to torch's or Keras's, for the tools that go by a layer's exact class."""

from collections.abc import Callable
from typing import Any

# Torch's tools wrap a module's class in one that they make, name with one of these, and expect to stay outermost.
_WRAPPERS = ("Parametrized", "FSDP", "Replicate", "DDP")


def rebased(cls: type, convert: Callable[[type], type]) -> type:
    """Converts the class inside any wrappers of torch's."""
    *mixins, base = cls.__bases__
    by_torch = _package(cls) in ("torch", "abc")  # the second, if the class has that metaclass
    if not by_torch or cls.__name__ not in [prefix + base.__name__ for prefix in _WRAPPERS]:
        return convert(cls)
    return type(cls.__name__, (*mixins, rebased(base, convert)), dict(vars(cls)))


def original(cls: type, where: str) -> type:
    """The class that one of ours stands in for, or that `accelerate` made it from."""

    def unwrapped(cls: type) -> type:
        if _package(cls) == "rnnfast" and _package(cls.__bases__[-1]) != "rnnfast":
            return cls.__bases__[-1]
        if "_original" not in vars(cls):
            raise ValueError(f"{where} has no class to return to: {cls.__name__} is a subclass of rnnfast's")
        return vars(cls)["_original"]

    return rebased(cls, unwrapped)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def register_with_opacus(cls: type) -> None:
    """Gives one of our classes the verdict and the replacement that Opacus has for torch's."""
    from opacus.validators import ModuleValidator, register_module_fixer, register_module_validator

    theirs = cls.__bases__[-1]

    def fix(module: Any, **options: Any) -> Any:
        return ModuleValidator.FIXERS[theirs](module._torch_twin(), **options)  # which refuses what Opacus would drop

    if theirs in ModuleValidator.FIXERS and cls not in ModuleValidator.VALIDATORS:
        register_module_validator(cls)(ModuleValidator.VALIDATORS[theirs])
        register_module_fixer(cls)(fix)
