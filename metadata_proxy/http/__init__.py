"""A small HTTP/1.1 server for WSGI apps, and a client. Both keep to deadlines."""
