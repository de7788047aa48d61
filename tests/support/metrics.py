"""Read /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def parse(body):
    """Values by name without its prefix, or by that name and the labels' values."""
    values = {}
    for family in text_string_to_metric_families(body.decode()):
        for sample in family.samples:
            name = sample.name.removeprefix("metadata_proxy_")
            values[(name, *sample.labels.values()) if sample.labels else name] = sample.value
    return values
