"""The options, and the parsing of the command line and config files into frozen Settings.

The files are those of the stock agents, Neutron's own DHCP and metadata agents. This package may
import only `model` and `runtime`.
"""
