"""What is measured. A suite is a module with a `TITLE` and `cases(device)`; listing it here adds it everywhere.

It may have a `summary(rows)` of its own.
"""

from benchmarks.suites import (
    forecaster,
    keras_fit,
    layers,
    odd_shapes,
    options,
    scaling,
    scan,
    serving,
    steps,
    variants,
)

SUITES = {
    "layers": layers,
    "odd": odd_shapes,
    "scaling": scaling,
    "steps": steps,
    "serving": serving,
    "variants": variants,
    "options": options,
    "scan": scan,
    "forecaster": forecaster,
    "keras": keras_fit,
}
