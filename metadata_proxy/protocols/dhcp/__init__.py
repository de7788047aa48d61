"""DHCPv4 and DHCPv6. Nothing here does I/O, and the package imports only model.

`policy` decides what a port is offered, for dnsmasq and for our own server alike. It reads
tenants' options with `extra_opts`, `values` and `codes`. Our own server is `server4` and
`server6`, which answer a `dhcp_guest` in the wire formats of `packet4` and `packet6`.
`options4` renders a guest's DHCPv4 options when its port changes.
"""
