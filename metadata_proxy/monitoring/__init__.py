"""What an operator sees of the agent: health/, logs/, the metrics and Guru Meditation Reports.

This package may import http, config, model and runtime.
"""
