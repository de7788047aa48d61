import importlib

import pytest

from metadata_proxy.monitoring.logs import senders
from metadata_proxy.protocols.metadata import access_log


@pytest.mark.parametrize("name", senders._PER_REQUEST)
def test_rate_limited_loggers_are_named_after_modules_that_exist(name):
    importlib.import_module(name)


def test_access_logger_has_its_documented_name():
    assert access_log.LOG.name == "metadata_proxy.metadata.access"
