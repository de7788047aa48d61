"""The network agent: serves each network that Neutron schedules to this host.

notifications, network_sync    update desired_state from Neutron's casts and from full syncs
dhcp_port_manager              fetches a network, and manages this host's DHCP ports on it
reconciler                     applies the desired state through each network's NetworkBackend
namespace, devices             manage the namespaces, devices and folders that any backend needs
dnsmasq/, builtin/             are the two backends, each behind a `driver`
guests, guest_events           list the guests for the operator, and log their events
ready_port_queue               tells Neutron which ports are served

It may import the shared modules in `agents` and the layers below, but no other agent.
"""
