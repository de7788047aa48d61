"""The NetworkBackend that runs dnsmasq and haproxy. Start reading at driver.py and backend.py.

It may import the network agent's namespace, plan and settings, and the layers below `agents`.
It never calls Neutron.
"""
