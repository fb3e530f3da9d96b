"""CUDA's rules for memory, streams and graphs, on host memory. `cupy_double` puts CuPy on top of it.

Work is done as late as CUDA allows: when something waits for it. So a missing wait reads poison or old values.
"""

import collections
import itertools
import threading
from typing import NamedTuple

LEGACY_STREAMS, PER_THREAD_STREAM = (0, 1), 2
# Values of cudaError_t.
INVALID_HANDLE, CAPTURE_UNSUPPORTED, CAPTURE_IMPLICIT = 400, 900, 906


class CudaError(Exception):
    def __init__(self, status):
        self.status = status


class Region(NamedTuple):
    start: int
    size: int
    device: int | None  # None for pinned host memory, which every GPU reaches.


class Graph:
    """Its destructors are called when the last handle is destroyed: the graph's own, or an executable copy's."""

    def __init__(self):
        self.work, self.destructors, self.handles = [], [], 1

    def release(self):
        self.handles -= 1
        if not self.handles:
            for destructor in self.destructors:
                destructor()


class Stream:
    def __init__(self, device, blocking):
        self.device, self.blocking = device, blocking  # A blocking stream keeps in step with the legacy one.
        self.graph = None  # What it is capturing.
        self._pending, self._done, self._lock = collections.deque(), 0, threading.RLock()

    def add(self, work):
        (self.graph.work if self.graph else self._pending).append(work)

    def mark(self):
        return Mark(self, self._done + len(self._pending))

    def has_reached(self, count):
        return self._done >= count

    def run(self, count):
        with self._lock:
            while self._done < count:
                self._done += 1
                self._pending.popleft()()


class Mark(NamedTuple):
    """The work that a stream had been given at some moment, which is what an event holds."""

    stream: Stream
    count: int

    def wait(self):
        self.stream.run(self.count)

    def is_reached(self):
        return self.stream.has_reached(self.count)


class _Current(threading.local):
    device = 0


class Gpus:
    def __init__(self, count):
        self.current = _Current()  # Each thread has its own.
        self.launch_blocking = False  # As CUDA_LAUNCH_BLOCKING=1, for callers whose own work does not queue here.
        self.graphs = {}
        self.handles = itertools.count(0x1000, 0x10)  # Clear of those of the default streams.
        self._legacy = [Stream(device, blocking=False) for device in range(count)]
        self._streams, self._regions = {}, {}

    def place(self, start, size, device):
        """Count this memory as a GPU's, or with None as pinned."""
        self.forget(start)
        self._regions[start] = Region(start, size, device)

    def forget(self, start):
        self._regions.pop(start, None)

    def region_of(self, address):
        """None for the host's ordinary memory. The newest comes first, since a lender's memory may have been reused."""
        regions = reversed([*self._regions.values()])
        return next((region for region in regions if region.start <= address <= region.start + region.size), None)

    def new_stream(self, blocking, device=None):
        handle = next(self.handles)
        self._streams[handle] = Stream(self.current.device if device is None else device, blocking)
        return handle

    def stream(self, handle):
        """The default streams' handles mean those of the current device."""
        device = self.current.device
        if handle in LEGACY_STREAMS:
            if any(stream.graph for stream in self._blocking_streams(device)):
                raise CudaError(CAPTURE_IMPLICIT)
            return self._legacy[device]
        if handle == PER_THREAD_STREAM:
            return self._streams.setdefault((threading.get_ident(), device), Stream(device, blocking=True))
        if handle not in self._streams:
            raise CudaError(INVALID_HANDLE)
        return self._streams[handle]

    def _blocking_streams(self, device):
        return [stream for stream in [*self._streams.values()] if stream.blocking and stream.device == device]

    def queue(self, handle, work):
        stream = self.stream(handle)
        if handle in LEGACY_STREAMS:
            for other in self._blocking_streams(stream.device):
                stream.add(other.mark().wait)
        elif stream.blocking and not stream.graph:
            stream.add(self._legacy[stream.device].mark().wait)
        stream.add(work)
        if self.launch_blocking and not stream.graph:
            stream.mark().wait()

    def mark(self, handle):
        """All that later work on this stream would wait for."""
        self.queue(handle, lambda: None)
        return self.stream(handle).mark()

    def wait_for_stream(self, handle):
        if self.stream(handle).graph:
            raise CudaError(CAPTURE_UNSUPPORTED)
        self.mark(handle).wait()

    def wait_for_device(self, device):
        for stream in (self._legacy[device], *self._streams.values()):
            if stream.device == device:
                stream.mark().wait()
