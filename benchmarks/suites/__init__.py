"""What is measured. A suite is a module with a `TITLE` and `cases(device)`; listing it here adds it everywhere."""

from benchmarks.suites import forecaster, keras_fit, layers, odd_shapes, options, scaling, scan, steps, variants

SUITES = {
    "layers": layers,
    "odd": odd_shapes,
    "scaling": scaling,
    "steps": steps,
    "variants": variants,
    "options": options,
    "scan": scan,
    "forecaster": forecaster,
    "keras": keras_fit,
}
