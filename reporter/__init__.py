"""Reports the state of running services to Neutron, from a process of its own."""
