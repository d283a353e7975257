"""What a process uses, from Linux's /proc."""

import os
from pathlib import Path


def memory(pid):
    """Return the resident megabytes."""
    return _status(pid, "VmRSS") / 1024


def threads(pid):
    return _status(pid, "Threads")


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def tcp_connections(pid):
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    sockets = {f"socket:[{line.split()[9]}]" for table in tables for line in table}
    return sum(os.readlink(path) in sockets for path in Path(f"/proc/{pid}/fd").iterdir())


def _status(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    # A process that has just ended has no memory.
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{field}:")), 0)
