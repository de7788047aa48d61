"""Register and validate the RabbitMQ options. oslo.messaging would fail only in a worker."""

import ssl
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

import oslo_messaging
import oslo_messaging.opts
from kombu import compression
from oslo_config import cfg
from oslo_messaging._drivers.impl_rabbit import Connection

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.lint import KnownOptions

_GROUP = "oslo_messaging_rabbit"
# oslo.messaging waits up to 30 s between attempts, which would outlast a short broker outage.
_RECONNECT_CEILING = 2

# The driver does arithmetic with these options, so they must not be empty.
_NUMBERS = (
    *("rpc_conn_pool_size", "conn_pool_min_size", "conn_pool_ttl"),
    *("heartbeat_rate", "heartbeat_timeout_threshold", "kombu_reconnect_delay"),
    *("rabbit_qos_prefetch_count", "rabbit_transient_queues_ttl"),
)


def register(conf: cfg.ConfigOpts) -> list[tuple[str | None, list[cfg.Opt]]]:
    """Register oslo.messaging's options, and return them by group."""
    listed = oslo_messaging.opts.list_opts()
    groups = [(group, opts) for group, opts in listed if group != "oslo_messaging_kafka"]
    for group, opts in groups:
        conf.register_opts(opts, group)
    conf.set_default("control_exchange", "neutron")
    conf.set_default("rabbit_interval_max", _RECONNECT_CEILING, _GROUP)
    return groups


def driver_name(conf: cfg.ConfigOpts) -> str:
    return str(oslo_messaging.TransportURL.parse(conf).transport.split("+")[0])


def check(conf: cfg.ConfigOpts, known: KnownOptions) -> None:
    """Raise ConfigError for an option that the driver would reject. Makes no connection."""
    _check_transport_url(conf)
    if driver_name(conf) not in ("rabbit", "kombu"):
        return
    values = dict(conf[_GROUP])
    for name, text in oslo_messaging.TransportURL.parse(conf).query.items():
        try:
            values[name] = known[_GROUP, name].type(text)
        except (KeyError, ValueError):
            # What looks like a query may be the rest of a password, so it is not quoted.
            raise ConfigError(
                f"transport_url: after the ?, only valid options of [{_GROUP}] may follow"
            ) from None
    if fault := next(_faults(values), None):
        raise ConfigError(f"[{_GROUP}] {fault}")


def _check_transport_url(conf: cfg.ConfigOpts) -> None:
    try:
        scheme = driver_name(conf)
    except (oslo_messaging.InvalidTransportURL, ValueError, AttributeError):
        # The library's own message would quote the password.
        raise ConfigError(
            "transport_url is not valid; expected rabbit://USER:PASSWORD@HOST:PORT/VHOST"
        ) from None
    if not entry_points(group="oslo.messaging.drivers", name=scheme):
        raise ConfigError("transport_url names an unknown driver; it usually starts with rabbit://")


def _faults(values: Mapping[str, Any]) -> Iterator[str]:
    for name in _NUMBERS:
        if values[name] is None:
            yield f"{name} is empty; give it a value, or remove the line for its default"
    if values["rpc_conn_pool_size"] < (least := values["conn_pool_min_size"]):
        yield f"rpc_conn_pool_size must be at least conn_pool_min_size, which is {least}"
    if values["heartbeat_rate"] <= 0:
        yield "heartbeat_rate must be above 0"
    if values["rabbit_stream_fanout"]:
        if not values["rabbit_transient_quorum_queue"]:
            yield "rabbit_stream_fanout needs rabbit_transient_quorum_queue = true"
        if values["rabbit_qos_prefetch_count"] <= 0:
            yield "rabbit_stream_fanout needs rabbit_qos_prefetch_count above 0"
    for name in "rabbit_quorum_queue", "rabbit_transient_quorum_queue":
        if values[name] and values["rabbit_ha_queues"]:
            yield f"{name} and rabbit_ha_queues exclude each other; turn one off"
    if method := values["kombu_compression"]:
        try:
            compression.get_encoder(method)  # type: ignore[no-untyped-call]
        except KeyError:
            yield f"kombu_compression {method} is unknown; use gzip, or remove the line"
    if values["ssl"]:
        yield from _tls_faults(values)


def _tls_faults(values: Mapping[str, Any]) -> Iterator[str]:
    if version := values.get("ssl_version"):
        try:
            Connection.validate_ssl_version(version)
        except RuntimeError:
            yield f"ssl_version {version} is unknown; remove the line"
    lowest, highest = values.get("tls_minimum_version"), values.get("tls_maximum_version")
    if lowest and highest and lowest > highest:
        yield "tls_minimum_version is above tls_maximum_version"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority := values["ssl_ca_file"]:
        try:
            context.load_verify_locations(authority)
        except OSError as error:
            yield f"cannot use ssl_ca_file {authority}: {error.strerror}"
    if certificate := values["ssl_cert_file"]:
        key = values["ssl_key_file"] or certificate
        try:
            # With no password argument, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            yield f"cannot use ssl_cert_file {certificate} with the key {key}: {error.strerror}"
