"""The agent, giving up on its privileged helper after seconds instead of minutes."""

from metadata_proxy.dhcp.dnsmasq import agent
from metadata_proxy.dhcp.host import diverter
from metadata_proxy.master.main import main

agent._STUCK_SECONDS = diverter._STUCK_SECONDS = 12
main()
