"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str) -> ModuleType:
    """Import an optional module on first use, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"this feature of jaxdp needs the package {package}: pip install {package}",
            name=package,
        ) from error
