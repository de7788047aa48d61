"""The protocols that answer guests: dhcp, dns, link (Ethernet, ARP, NDP) and metadata.

They may import monitoring, http, config, model and runtime. They import neither each other nor a
source, an agent or an oslo library. An agent passes in the guest and the server's addresses.
"""
