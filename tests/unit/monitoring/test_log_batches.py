"""A batch of lines reaches the log exactly as oslo.log would write each line alone."""

import io
import logging
import queue

import pytest
from oslo_config import cfg
from oslo_log import formatters, log

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs import batches, channel, many_lines

LINES = [("req-1", 'a "GET /req-1" 100%'), ("req-2", "%(name)s req-1"), ("req-3", "third")]


@pytest.fixture
def logger(request):
    return logging.Logger(request.node.name)


def context_formatter(layout):
    conf = cfg.ConfigOpts()
    log.register_options(conf)
    conf([], default_config_files=[], default_config_dirs=[])
    if layout:
        conf.set_override("logging_context_format_string", layout)
    return formatters.ContextFormatter(config=conf)


def write_batch(monkeypatch, logger, stream, formatter):
    handler = logging.StreamHandler(stream)
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    common = logging.makeLogRecord({"name": logger.name, "levelno": logging.INFO})
    with monkeypatch.context() as patch:
        patch.setattr(logging, "getLogger", lambda _: logger)
        batches.write(common, LINES)
    return common


@pytest.mark.parametrize(
    "layout",
    [
        None,
        "%(request_id)s %(message)s [%(request_id)s]",
        "%(message)s",
        "%(request_id).4s %(message)s",
        "%(request_id)s %(message).7s",
        "%(request_id)s %(message)s %(message)s",
        "JSON",
    ],
)
def test_a_batch_reads_like_its_lines_written_singly(monkeypatch, logger, layout):
    formatter = formatters.JSONFormatter() if layout == "JSON" else context_formatter(layout)
    common = write_batch(monkeypatch, logger, stream := io.StringIO(), formatter)
    expected = []
    for request_id, message in LINES:
        own = {"msg": message, "context": channel.LineContext(request_id=request_id)}
        expected.append(formatter.format(logging.makeLogRecord(vars(common) | own)))
    assert stream.getvalue().splitlines() == expected


def test_a_full_disk_counts_every_line_of_a_batch(monkeypatch, logger):
    before = metrics.DROPPED_LINES.read()
    with open("/dev/full", "wb", buffering=0) as full:
        stream = io.TextIOWrapper(full, write_through=True)
        write_batch(monkeypatch, logger, stream, context_formatter(None))
    assert metrics.DROPPED_LINES.read() == before + len(LINES)


def test_each_line_crosses_the_channel_in_order_or_is_counted(monkeypatch, logger):
    lines = [(f"req-{number}", "x" * 1000) for number in range(4000)]
    before, received = metrics.DROPPED_LINES.read(), []
    sending, receiving = channel.create()
    with sending, receiving:
        with monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [channel.LogSender(sending)])
            many_lines.info(logger, lines)
        with pytest.raises(queue.Empty):  # noqa: PT012
            while True:
                received += channel.DatagramQueue(receiving).get(0).lines
    assert 0 < len(received) < len(lines)
    assert received == lines[: len(received)]
    assert metrics.DROPPED_LINES.read() - before == len(lines) - len(received)
