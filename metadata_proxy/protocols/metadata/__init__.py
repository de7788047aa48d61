"""The metadata protocol: identify a guest's HTTP request, forward it to Nova, and check Nova.

Start with `app`. This package may import `monitoring`, `http`, `model` and `runtime`, but no other
protocol and no oslo library.
"""
