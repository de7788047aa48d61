"""`metadata-proxy-ctl`: look at a running agent, or try its config without one."""
