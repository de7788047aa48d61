"""Read ports from Neutron, over its RPC API on RabbitMQ.

source, sync_scheduler,   keep one host's inventory current: what to read, when to read it,
inventory, change_filter  and which fanout notifications call for a sync
guest_checker             without those notifications, check a guest's records at its DHCP request
port_finder, batch_*      search for single ports, with many searches in one call
dhcp_plugin_api           the calls by which the network agent manages its DHCP ports
parsing                   the only parser of Neutron's records
client, send_pool         RPC calls, and the connection on which they are sent
listener, fanout          casts and fanouts

This package may import monitoring, http, config, model and runtime.
"""
