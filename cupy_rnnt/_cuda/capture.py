"""The memory of a call on CuPy arrays that is captured in a CUDA graph.

Every replay writes to the addresses that were captured, but CuPy's pool knows nothing of graphs, and would hand them
to later arrays. So the call's blocks are held here until CUDA reports that the graph is gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from cupy_rnnt._cuda import driver

_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE_REFERENCE = 1  # CU_GRAPH_USER_OBJECT_MOVE


class _Held(NamedTuple):
    blocks: list[Any]
    destroyed_at: ctypes.c_int64  # 0 while the graph lives.


_HELD: dict[int, _Held] = {}


@contextlib.contextmanager
def memory_kept_for_graph(stream: int) -> Iterator[None]:
    """For a stream that is capturing."""
    cuda, held = driver.cupy().cuda, _Held([], ctypes.c_int64(0))
    allocate = cuda.get_allocator()

    def allocate_and_hold(size: int) -> Any:
        block = allocate(size)
        if not isinstance(block.mem, cuda.MemoryAsync):  # The graph owns such a block, and must also free it.
            held.blocks.append(block)
        return block

    _HELD[id(held)] = held
    with contextlib.suppress(OSError):  # Without Linux's driver library, the blocks are held for good.
        _report_destruction(stream, held.destroyed_at)
    with cuda.using_allocator(allocate_and_hold):
        yield


def free_unused() -> None:
    """Give back the blocks of the graphs that are gone."""
    for key, held in list(_HELD.items()):
        if held.destroyed_at.value:
            _HELD.pop(key, None)


@functools.cache
def _libcuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _report_destruction(stream: int, destroyed_at: ctypes.c_int64) -> None:
    """Give the graph a CUDA user object, for which CuPy has no binding. If a step fails, no report ever comes.

    The destructor runs on a thread of the driver's, perhaps after Python has ended. So it is the C library's ``time``,
    which writes to the address that it is given.
    """
    cuda, status, graph, user_object = _libcuda(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    destructor, references = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p), 1
    out = ctypes.byref
    if cuda.cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), out(status), None, out(graph), None, None):
        return
    if cuda.cuUserObjectCreate(out(user_object), out(destroyed_at), destructor, references, _NO_DESTRUCTOR_SYNC):
        return
    cuda.cuGraphRetainUserObject(graph, user_object, references, _MOVE_REFERENCE)
