"""What the master checks before it starts the network agent's worker, in either mode."""

from pathlib import Path

from metadata_proxy.agents import helper_start
from metadata_proxy.agents.network import stock_agent
from metadata_proxy.agents.worker_spec import AlreadyInUse
from metadata_proxy.config.settings import Settings


def check_node(settings: Settings) -> None:
    helper_start.check_kernel()
    if pids := stock_agent.conflicting(settings.state_path, Path(settings.conf.dhcp_confs)):
        raise AlreadyInUse(
            f"{stock_agent.NAME} is running as pid {', '.join(map(str, pids))}, on the same "
            "state_path or dhcp_confs; stop it first"
        )
