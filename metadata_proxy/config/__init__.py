"""The command line and the stock agents' config files, parsed into frozen settings."""
