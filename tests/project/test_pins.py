"""The files of tested versions leave no package to the index's newest release."""

import configparser
import importlib.metadata
import re

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT


def pinned_names():
    lines = [line for path in ROOT.glob("requirements-test*.txt") for line in path.read_text().splitlines()]
    return {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}


def names_needed_by(texts):
    """The requirements' names, and those of all that they require in turn, as far as it is installed."""
    seen, waiting = set(), [(text, "") for text in texts]
    while waiting:
        text, parent_extra = waiting.pop()
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                for installed in importlib.metadata.distributions(name=name):
                    waiting += [(need, extra) for need in installed.requires or ()]
    return {name for name, _ in seen}


def test_every_package_that_the_scripts_install_is_pinned():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [setup["options.extras_require"][name] for name in ("test", "cuda12", "cuda13", "cuda13-libraries")]
    groups = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[2]  # Python 3.10 reads no TOML.
    needed = names_needed_by([*filter(None, "\n".join(extras).splitlines()), *re.findall(r'"(.+?)"', groups)])
    assert {"iniconfig", "nemo-toolkit"} <= needed
    assert needed - pinned_names() <= {"cupy-rnnt"}, "Run bash scripts/pin_versions.sh."
