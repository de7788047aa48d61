"""Host mode: the worker itself answers the guests whose taps are on this host.

taps, sync, hints   what is here, and what Neutron says of it: an `inventory`, kept in a `store`
roster              joins the two into guests, and has their frames diverted to the gate
responder           DHCP, ARP and neighbour discovery, by `answer4` and `answer6`
resolver            DNS, from `names`
metadata            the link-local metadata addresses
"""
