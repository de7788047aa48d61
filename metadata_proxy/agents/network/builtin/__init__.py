"""The built-in mode: the worker itself answers DHCP, DNS and metadata in every DHCP namespace.

backend             makes one network's devices and sockets match its ports
served_network      what the event loops read: a network's plan, and its `port_index`
network_sockets     opens a network's sockets; `guest_sockets` gives them to the loops and master
dhcp_responder      finds a request's port and link, and answers; `dhcp_listener` does its I/O
dns_answerer        answers DNS; `upstream_sockets` forwards from inside the namespace
metadata_listener   passes metadata requests to the metadata service
network_file        the saved state, which `succession` also hands to the next worker
dnsmasq_files       takes over from dnsmasq, and keeps `dhcp6_leases` for the way back
unused_lines        finds the lines of dnsmasq_config_file that have no effect here
guest_server        joins the parts that all networks share
driver, worker      start all of this, and describe the process to the master

It may import the parsers in `dnsmasq`. Nothing else in `network` imports it.
"""
