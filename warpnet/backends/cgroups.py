"""Finds the control groups (version 2) whose limits bind this process."""

from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders() -> list[Path]:
    """That of the process's own group, such as a systemd service's, and of each above it. Some may not exist."""
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    return [ROOT / group for group in (own, *own.parents)]
