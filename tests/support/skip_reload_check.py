"""The agent without its waits for dnsmasq: the control for the tests of the race."""

from metadata_proxy.agents.network.dnsmasq import daemon, dnsmasq_process
from metadata_proxy.master.main import main

daemon.Daemon.find = lambda self: True
dnsmasq_process.DnsmasqProcess._await_reload_check = lambda self, wanted: True
main()
