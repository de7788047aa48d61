"""The workers' side of `metadata-proxy-ctl explain`, as far as all agents share it.

`routes` serves the command, `search` finds the ports that it names, and `steps` and `nova_step`
judge the parts of a guest's path that every mode has. Each agent adds its own steps in its
`explainer.py`. This package imports no agent.
"""
