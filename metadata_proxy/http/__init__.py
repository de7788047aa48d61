"""A small HTTP/1.1 server for WSGI apps, and an HTTP client. Both enforce deadlines.

Start with `server` and `upstream`. This package may import only `model` and `runtime`.
"""
