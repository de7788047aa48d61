"""The compute agent, in host mode and under OVN. It answers the guests behind this host's taps.

taps, table_updater     learn which taps are here, and which ports the source has for them
tap_state, tap_pinner   decide which instance is behind each tap, and record that on the device
guest_table             joins taps and ports into one `guest_entry` each; `state_file` saves it
rule_sync               redirects guests' frames to us; `rule_inspector` checks that it still works
packet_loop             answers DHCP, ARP and neighbour discovery
metadata_listener       serves metadata, and `tap_lookup` finds the instance
tap_server              starts all of this, for any mode
agent, worker           host mode's worker; `host_services` has what it gives each guest
ovn/                    the worker that replaces OVN's metadata agent

This package may import the modules in `agents` and any lower layer, but no other agent.
"""
