"""The agent without its waits for dnsmasq: the control for the tests of the race."""

from metadata_proxy.dhcp.dnsmasq import process, server
from metadata_proxy.master.main import main

process.Process.find = lambda self: True
server.Server._await_proof = lambda self, wanted: True
main()
