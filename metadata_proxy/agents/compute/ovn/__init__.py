"""The service `ovn-metadata`: a tap server for metadata alone, since OVN does DHCP and DNS.

services            what each guest is given
localport_plugger   attaches the devices for ports without a tap; `localport_plan` decides how
takeover            replaces the stock agent, and gives way to it, without losing a request
probe_socket        answers deployers' probes of `metadata_proxy_socket`
agent, worker       start all of this, and describe the process to the master

This package may import what `compute` may, but of the sources only OVN's.
"""
