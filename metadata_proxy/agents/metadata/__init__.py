"""The metadata agent. It answers the requests that haproxy forwards from routers and DHCP ports.

`port_lookup` finds the instance from haproxy's headers, and `caching_lookup` optionally remembers
it. `agent` connects them to `protocols.metadata`, and `worker` describes the process to the master.
This package may import the modules in `agents` and any lower layer, but no other agent.
"""
