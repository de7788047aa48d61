"""The lock files agree with pyproject.toml. If they do not, run tools/lock.

A missing indirect library shows only in tools/package, where pip refuses to add it.
"""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
RUN = PROJECT["project"]["dependencies"]
BUILD = PROJECT["dependency-groups"]["build"] + PROJECT["build-system"]["requires"]


def lock(name):
    return (CHECKOUT / "tools/packaging" / name).read_text()


def disagreements(wanted, text):
    """Compare requirements with a lock, whose comments say who asked for each library."""
    entries = re.findall(r"^([\w.-]+)==(\S+)(.*?)(?=^\w|\Z)", text, re.MULTILINE | re.DOTALL)
    versions = {name: version for name, version, _ in entries}
    requirements = [(canonicalize_name(each.name), each) for each in map(Requirement, wanted)]
    direct = {name for name, _, rest in entries if "metadata-proxy (pyproject.toml" in rest}
    return [
        *(f"{name} has no hash" for name, _, rest in entries if "--hash=sha256:" not in rest),
        *(f"{each} cannot be compared" for _, each in requirements if each.extras or each.marker),
        *(f"{name} is not asked for" for name in sorted(direct - dict(requirements).keys())),
        *(
            f"{requirement} is not met"
            for name, requirement in requirements
            if name not in direct or versions[name] not in requirement.specifier
        ),
    ]


@pytest.mark.parametrize(
    ("wanted", "name"), [(RUN, "requirements.txt"), (BUILD, "build-requirements.txt")]
)
def test_the_lock_agrees_with_pyproject(wanted, name):
    assert disagreements(wanted, lock(name)) == [], "run tools/lock"


def test_each_kind_of_disagreement_is_found():
    text = lock("requirements.txt")
    others = [each for each in RUN if not each.startswith("webob")]
    assert disagreements(others, text) == ["webob is not asked for"]
    assert disagreements([*others, "WebOb>=99"], text) == ["WebOb>=99 is not met"]
    assert disagreements([*RUN, "tenacity"], text) == ["tenacity is not met"]
    assert disagreements([*others, "webob[docs]"], text) == ["webob[docs] cannot be compared"]
    unhashed = re.sub(r"(?m)^(webob==\S+)( \\\n +--hash=\S+)+", r"\1", text)
    assert disagreements(RUN, unhashed) == ["webob has no hash"]
