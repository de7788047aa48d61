"""A Guru Meditation Report on SIGUSR2, for any of our processes."""

import os
import types

from oslo_config import cfg
from oslo_reports.generators.conf import ConfigReportGenerator
from oslo_reports.guru_meditation_report import TextGuruMeditation

from metadata_proxy import __version__

_PACKAGE = types.SimpleNamespace(
    vendor_string=lambda: "metadata-proxy",
    product_string=lambda: "metadata-proxy",
    version_string_with_package=lambda: __version__,
)


def report(conf: cfg.ConfigOpts, frame: types.FrameType | None = None) -> None:
    """Write to stderr, or to a file in `[oslo_reports] log_dir`. Secrets are masked."""
    TextGuruMeditation.persistent_sections = [("Options", ConfigReportGenerator(conf))]
    name = f"metadata-proxy-{os.getpid()}"
    TextGuruMeditation.handle_signal(_PACKAGE, name, conf.oslo_reports.log_dir, frame)
