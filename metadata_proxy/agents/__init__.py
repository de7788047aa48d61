"""The DHCP service. `policy` says what a port is offered; `dnsmasq/` or `host/` serves it."""
