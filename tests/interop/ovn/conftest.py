"""The ML2/OVN lab, for every test in this folder. It runs beside the other lab."""

import uuid

import pytest

pytest.register_assert_rewrite("tests.interop.ovn.asking")

from tests.interop.cloud_init import CloudInit  # noqa: E402
from tests.lab import control  # noqa: E402
from tests.lab.cloud import Cloud  # noqa: E402
from tests.lab.layout import Lab  # noqa: E402
from tests.lab.ovn_node import OvnNode  # noqa: E402


@pytest.fixture(scope="package")
def lab():
    with control.for_run(Lab.from_environment(has_ovn=True)) as lab:
        yield lab


@pytest.fixture(scope="package")
def cloud(lab):
    return Cloud(lab)


@pytest.fixture(scope="package")
def cloud_init(lab):
    return CloudInit(lab)


@pytest.fixture(scope="package")
def project():
    """One project for most networks, since a new one's security group takes long to make."""
    return uuid.uuid4().hex


@pytest.fixture
def node(lab):
    """A node on which the test starts its own agents."""
    with OvnNode(lab) as node:
        yield node
