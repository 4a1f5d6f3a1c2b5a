"""Install the top-level recipes and transformation sets inside the package, where they collide with nothing."""

from setuptools import find_packages, setup

SHIPPED_DIRECTORIES = {"athena.shipped.transforms": "transforms", "athena.shipped.zoo": "zoo"}

setup(
    packages=[*find_packages(include=["athena", "athena.*"]), *SHIPPED_DIRECTORIES],
    package_dir={"athena": "athena", **SHIPPED_DIRECTORIES},
)
