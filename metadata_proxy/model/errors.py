"""Errors that more than one protocol or source raises."""


class MalformedPacket(Exception):
    pass
