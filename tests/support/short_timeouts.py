"""The agent, giving up on its privileged helper after seconds instead of minutes."""

from metadata_proxy.agents.compute import rule_sync
from metadata_proxy.agents.network import agent
from metadata_proxy.master.main import main

agent._STUCK_SECONDS = rule_sync._STUCK_SECONDS = 12
main()
