"""Finds the packages. The top-level folders install inside minicpm_runtime, which pyproject.toml cannot discover."""

from setuptools import find_packages, setup

PACKAGE = "minicpm_runtime"
FOLDERS = ["deploy", "gateway", "manifests", "runtime", "wgsl", "worker"]

# scripts/setup links these folders into the package, so the same name can be found twice.
inner = {*FOLDERS, *find_packages(PACKAGE), *find_packages(include=[f"{folder}.*" for folder in FOLDERS])}
setup(
    packages=[PACKAGE, *sorted(f"{PACKAGE}.{name}" for name in inner)],
    package_dir={PACKAGE: PACKAGE} | {f"{PACKAGE}.{folder}": folder for folder in FOLDERS},
)
