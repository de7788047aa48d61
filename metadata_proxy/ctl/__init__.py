"""`metadata-proxy-ctl`: inspect a running agent, or check a config before starting one.

`main` parses the command line, and the other modules implement the subcommands. This package is in
the top layer: it may import every other package except `demo`.
"""
