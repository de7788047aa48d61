"""dnsmasq mode: the networks that Neutron schedules here, each with a namespace and a dnsmasq.

casts, sync    change what is `cache`
dealings       ask Neutron for what a network lacks: a fresh copy, or its DHCP port
reconcile      make the host match, without ever waiting for Neutron
preflight      test the settings before a daemon is stopped, which `rollout` paces
devices        notice a device that has lost its switch
ready          then tell Neutron which ports are served
"""
