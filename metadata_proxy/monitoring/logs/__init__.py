"""One log for all processes, which never blocks them.

Each process filters its records (`senders`) and sends them as datagrams (`channel`) to the log
writer process (`writer`). This package may import the metrics, config, model and runtime.
"""
