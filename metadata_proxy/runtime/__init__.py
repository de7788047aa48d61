"""Support for processes: system calls, files, systemd, threads and shared memory.

This is the lowest layer. It imports no other package of the project.
"""
