"""The agent without its waits for dnsmasq: the control for the tests of the race."""

from metadata_proxy.agents.network.dnsmasq import daemon, dnsmasq_process
from metadata_proxy.master.main import main

daemon.Process.find = lambda self: True
dnsmasq_process.Server._await_proof = lambda self, wanted: True
main()
