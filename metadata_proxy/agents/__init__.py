"""The agents. Each one connects a source of ports to the protocols, inside a worker process.

metadata/   answers the requests that haproxy forwards
compute/    host mode: serves the guests on this host's tap devices
network/    dnsmasq mode: serves the DHCP namespaces

Each agent's `worker` module describes its process in a `WorkerSpec`, and `workers` picks the specs
for a config. An agent may import the shared modules here and any package but master, ctl and demo.
It never imports another agent.
"""
