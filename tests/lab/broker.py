"""Looks into the lab's RabbitMQ: its queues, and the RPC messages that pass through it."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import amqp

# Debian's wrappers in /usr/sbin would use the system's data.
BIN = Path("/usr/lib/rabbitmq/bin")


def _connection(lab, vhost="/"):
    return amqp.Connection(lab.address("rabbitmq"), "lab", lab.secret, virtual_host=vhost)


def _control(lab, *argv):
    command = [BIN / "rabbitmqctl", "-q", *argv]
    return subprocess.check_output(command, env=lab.environment(), timeout=60)


def add_vhost(lab, name):
    _control(lab, "add_vhost", name)
    _control(lab, "set_permissions", "--vhost", name, "lab", ".*", ".*", ".*")


def cut_connections(lab):
    _control(lab, "close_all_connections", "a test")


def is_consumed(lab, queue, vhost="/"):
    with contextlib.suppress(OSError, amqp.AMQPError), _connection(lab, vhost) as connection:
        return connection.channel().queue_declare(queue, passive=True).consumer_count > 0
    return False


def consumers(lab):
    """How many consumers each queue has, by name."""
    rows = json.loads(_control(lab, "list_queues", "name", "consumers", "--formatter=json"))
    return {row["name"]: row["consumers"] for row in rows}


def queue_types(lab, vhost):
    """Whether each queue is classic, quorum or a stream, by name."""
    listing = _control(lab, "list_queues", "--vhost", vhost, "name", "type", "--formatter=json")
    return {row["name"]: row["type"] for row in json.loads(listing)}


def _decode(message):
    body = json.loads(json.loads(message.body)["oslo.message"])
    return {
        "time": time.time(),
        "exchange": message.headers["exchange_name"],
        "routing_key": message.headers["routing_keys"][0],
        "routed_queues": message.headers.get("routed_queues"),
        "message": {key: value for key, value in body.items() if not key.startswith("_context_")},
    }


def tap(lab, seconds, show):
    """Call `show` with every RPC message published for `seconds`. Run one tap at a time."""
    with _connection(lab) as connection:
        channel = connection.channel()
        queue = channel.queue_declare(exclusive=True).queue
        channel.queue_bind(queue, "amq.rabbitmq.trace", "publish.#")
        channel.basic_consume(queue, callback=lambda raw: show(_decode(raw)), no_ack=True)
        _control(lab, "trace_on")
        try:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                with contextlib.suppress(TimeoutError):
                    connection.drain_events(timeout=0.5)
        finally:
            _control(lab, "trace_off")
