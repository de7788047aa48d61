"""haproxy's settings as Neutron's agents give them."""


def stock_config(binds, by, value, backend):
    """Return haproxy's config. `by` is "network" or "router", and `value` is its id."""
    own, other = ("Network", "Router") if by == "network" else ("Router", "Network")
    bind_lines = "\n    ".join(f"bind {bind}" for bind in binds)
    return f"""\
global
    maxconn 1024
    nbthread 2
defaults
    mode http
    option http-server-close
    option forwardfor
    retries 3
    timeout connect 30s
    timeout http-request 30s
    timeout http-keep-alive 30s
    timeout client 32s
    timeout server 32s
listen guests
    {bind_lines}
    http-request del-header X-Neutron-{other}-ID
    http-request set-header X-Neutron-{own}-ID {value}
    server metadata {backend}
"""
