"""Errors that more than one protocol or source raises."""


class MalformedPacket(Exception):
    """A guest's packet cannot be parsed, or is not one that the server answers."""
