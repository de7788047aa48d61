"""The guests' DNS resolver. It may import model, runtime, http and monitoring.

These modules decide what a guest is told, and do no I/O: `packet` (the wire format), `zones` (name
lookup), `answers` (the choice of reply) and `cached_reply` (what may be cached).

The rest run on the event loop of `resolver`. `udp_server` and `tcp_server` talk to guests, within
the quotas of `limits`. `query_handler` gathers what `answers` needs: ports from `zone_cache`, which
fetches them on threads, and outside replies from `answer_cache` or `forwarder_pool`.
`upstream_server` holds the sockets to one forwarder, and `forwarder_check` probes the forwarders
for /readyz.
"""
