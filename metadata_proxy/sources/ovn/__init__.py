"""Read ports from OVN's southbound database, and match them with Open vSwitch's interfaces.

source                keep one host's inventory current
replica               a live copy of chosen rows of one database
switch, southbound    the rows that are read from each database, and their parsers
inventory             join the two into an inventory
port_finder           search the whole southbound database, for an operator
client                a single transaction on a connection of its own, with exact error messages
endpoints, schema     where the databases are, and how their columns are declared
agent_keys            the keys by which Neutron tells that an agent is alive

This package may import monitoring, http, config, model and runtime.
"""
