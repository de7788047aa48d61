"""Finds and measures the processes of a session, which is how the lab groups a service."""

import contextlib
import os

import psutil


def session(leader):
    """Every live process in the session that the pid `leader` started."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members


def _total(leader, measure):
    total = 0
    for process in session(leader):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def cpu_seconds(leader):
    """User and system time, with that of children already reaped."""
    return _total(leader, lambda process: sum(process.cpu_times()[:4]))


def pss_mib(leader):
    return _total(leader, lambda process: process.memory_full_info().pss) / 2**20


def start_time(pid):
    """In clock ticks since boot, so a stepped clock cannot change it; None once it has ended."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            fields = stat.read().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields[19]
