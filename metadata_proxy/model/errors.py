"""Errors that more than one protocol or source raises."""


class Malformed(Exception):
    pass
