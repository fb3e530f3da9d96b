"""How much more of the host's memory this process can have. Only Linux tells."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def available() -> float:
    """In bytes: the least that the machine, the process's limits and its control groups leave. Infinite if unknown."""
    machine, limits, status = _read("proc/meminfo"), _read("proc/self/limits"), _read("proc/self/status")
    swap = 1024 * _number(machine, "SwapFree:", 0)
    rooms = [
        1024 * _number(machine, "MemAvailable:") + swap,
        _number(limits, "Max address space") - 1024 * _number(status, "VmSize:", 0),
        _number(limits, "Max data size") - 1024 * _number(status, "VmData:", 0),
        *_rooms_in_groups(swap),
    ]
    return max(min(rooms), 0)


def _rooms_in_groups(swap: float) -> Iterator[float]:
    """A group's limit binds all below it. Cached files do not count as used, since the kernel can drop them."""
    for controllers, path in re.findall(r"^\d+:(|memory):/(.*)$", _read("proc/self/cgroup"), re.MULTILINE):
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(path), *Path(path).parents):
            folder = Path("sys/fs/cgroup", controllers, group)
            room = _number(_read(folder / limit), "") - _number(_read(folder / "memory.stat"), used, 0)
            yield room + min(swap, _number(_read(folder / "memory.swap.max"), ""))


def _read(path: str | Path) -> str:
    try:
        return (ROOT / path).read_text(encoding="latin-1")
    except OSError:
        return ""


def _number(text: str, key: str, default: float = math.inf) -> float:
    """The number that follows ``key`` at the start of a line. "max" and "unlimited" are not numbers."""
    found = re.search(rf"^{key}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else default
