"""The compute agent, in host mode and under OVN or Calico. It answers the guests behind taps.

taps, table_updater     learn which taps are here, and which ports the source has for them
tap_state, tap_pinner   decide which instance is behind each tap, and record that on the device
guest_table             joins taps and ports into one `guest_entry` each; `state_file` saves it
rule_sync               redirects guests' frames to us; `rule_inspector` checks that it still works
packet_loop             answers DHCP, ARP and neighbour discovery
metadata_listener       serves metadata, and `tap_lookup` finds the instance
tap_server              starts all of this, for any mode
agent, worker           the DHCP worker; `mode` says what it needs from host mode or Calico mode
host_mode               ports from Neutron; `host_services` has what it gives each guest
calico/                 ports from etcd, on routed taps, for which `router_advertiser` runs too
ovn/                    the worker that replaces OVN's metadata agent

This package may import the modules in `agents` and any lower layer, but no other agent.
"""
