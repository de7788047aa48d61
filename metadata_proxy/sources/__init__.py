"""Where ports come from. Each source is a folder that implements `model.port_source`.

A source may import monitoring, http, config, model and runtime. It imports no other source, no
protocol and no agent.
"""
