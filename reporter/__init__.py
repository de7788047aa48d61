"""Sends the services' heartbeats to Neutron, from a process of its own.

The reporter knows the agents only by their status routes. It may import the sources,
monitoring, and the packages below monitoring.
"""
