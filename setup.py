"""Maps the source folders to packages; all other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# `kernels` is taken on PyPI, so that folder installs as `rnnfast_kernels`.
FOLDERS = {"rnnfast": "rnnfast", "rnnfast_kernels": "kernels"}

setup(
    package_dir=FOLDERS,
    packages=[
        name
        for package, folder in FOLDERS.items()
        for name in (package, *(f"{package}.{child}" for child in find_packages(folder)))
    ],
    package_data={package: ["py.typed"] for package in FOLDERS}
    | {"rnnfast.forecast.model.pretrained": ["*.safetensors"]},
)
