"""The message for a toolkit that is too old."""

from __future__ import annotations

import importlib


def needs_version(package: str, least: str, what: str) -> None:
    """Raise a ``RuntimeError`` if the package is older than ``least``.

    ``package`` is the name that is imported, such as "nemo". ``what`` completes "... needs nemo 3.0.0 or later".
    A prerelease counts as the release that it leads to.
    """
    from packaging.version import Version  # Every toolkit brings it, but PyTorch alone does not.

    found = importlib.import_module(package).__version__
    if Version(Version(found).base_version) < Version(least):
        raise RuntimeError(f"{what} needs {package} {least} or later, but this is {package} {found}. Upgrade it.")
