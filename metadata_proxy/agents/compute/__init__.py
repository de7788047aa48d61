"""Host mode: the worker itself answers the guests whose taps are on this host.

taps, sync, hints   what is here, and what Neutron says of it: an `inventory`, kept in a `store`
claims, pinning     which instance holds each tap
roster, seats       join these into guests, with the `servers` and `sources` of each tap
diverter            has their frames diverted to the gate, and the `inspector` checks that they are
responder           DHCP, ARP and neighbour discovery, by `answer4` and `answer6`
resolver, dns_*     DNS, from `names` or by `forwarding`
metadata            the link-local metadata addresses
"""
