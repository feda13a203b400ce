"""Install the four code folders under the `limphome` namespace."""

from setuptools import find_packages, setup

FOLDERS = ("runtime", "calibration", "export", "tools")

setup(
    package_dir={f"limphome.{folder}": folder for folder in FOLDERS},
    packages=[
        f"limphome.{package}"
        for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_data={"": ["py.typed", "*.html", "*.dbc", "*.template", "*.toml", "kit/*"]},
)
