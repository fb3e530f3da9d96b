"""A test double of CuPy's driver layer: CuPy's own host code runs, and its launches land on the emulator.

    double = cupy_double.install()
    import cupy

CuPy's Cython modules reach CUDA through the C function pointers that two of them export in `__pyx_capi__`.
`install` replaces those as the two load, before any other module has copied them. That cannot be undone, so
use it in a subprocess, with a `CUPY_CACHE_DIR` of its own. Memory, streams and graphs follow `pretend_gpus`, and CuPy's
pool is on. CuPy's own kernels (`fill`, `sum`, `astype`) cannot be emulated, and end up in `failures`: NumPy stands in
for those that `CupyDevice` uses, and for cuBLAS.
"""

import ctypes
import functools
import importlib.machinery
import sys
import threading
from typing import NamedTuple

import numpy as np

from cupy_rnnt._core import dlpack
from cupy_rnnt._cuda import capture
from support import cupy_kernels, cython_exports, emulator, pretend_gpus
from support.pretend_gpus import CudaError

_RUNTIME = "cupy_backends.cuda.api.runtime"
_DRIVER = "cupy_backends.cuda.api.driver"

# Constants of CUDA and DLPack.
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_NON_BLOCKING = 1
_UNREGISTERED_MEMORY, _PINNED_MEMORY, _DEVICE_MEMORY = 0, 1, 2
_NO_DEVICE = -2
_OUT_OF_MEMORY, _INVALID_DEVICE, _NOT_READY = 2, 101, 600
_MEMORY_BYTES = 16 << 30
_ADDRESSES = range(0x5500 << 32, 1 << 47)  # Where Linux puts the heap and the mappings.
_DLPACK_CUDA = 2
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_installed = []  # The process's one double, once there is one.


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_mem: int
    stream: int
    device: int


class Compile(NamedTuple):
    architecture: str  # such as "sm_90"
    source: str


class Load(NamedTuple):
    device: int
    source: str


class _Compiling(threading.local):
    source = None  # what CuPy is compiling or fetching from its cache


class Double:
    """The pretend machine, and a record of what CuPy has asked of it. Each record is a list."""

    def __init__(self, capabilities):
        self.capabilities = tuple(capabilities)
        self.gpus = pretend_gpus.Gpus(len(self.capabilities))
        self.launches: list[Launch] = []
        self.compiles: list[Compile] = []  # by NVRTC, so not those found in a cache
        self.loads: list[Load] = []
        self.mallocs: list[int] = []  # the bytes asked of CuPy's pool
        self.synchronisations: list[str] = []  # the name of each call that would wait for the device
        self.failures: list[Exception] = []  # a GPU would not report these at the launch either
        self._compiling = _Compiling()
        self._launch_error = None

    def finish(self) -> None:
        """Does the work that nothing has waited for."""
        for device in range(len(self.capabilities)):
            self.gpus.wait_for_device(device)

    def fail_next_launch(self, status: int = 701, name: str = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES") -> None:
        """Makes the next launch raise a `CUDADriverError`, without running or being recorded."""
        error_type = sys.modules[_DRIVER].CUDADriverError
        # Its constructor would ask the real driver for the message.
        self._launch_error = error_type.__new__(error_type, name)
        self._launch_error.status = status


class _Runtime:
    """Replaces the functions of the same names in CuPy's `runtime` module."""

    def __init__(self, double):
        self._double, self._gpus = double, double.gpus
        self._allocations = {}
        self._event_devices, self._marks = {}, {}

    def getDeviceCount(self):
        return len(self._double.capabilities)

    def getDevice(self):
        return self._gpus.current.device

    def setDevice(self, device):
        if not 0 <= device < self.getDeviceCount():
            raise CudaError(_INVALID_DEVICE)
        self._gpus.current.device = device

    def getDeviceProperties(self, device):
        major, minor = self._double.capabilities[device]
        return {
            "name": f"Emulated sm_{major}{minor}".encode(),
            "major": major,
            "minor": minor,
            "totalGlobalMem": _MEMORY_BYTES,
            "multiProcessorCount": 4,
            "maxThreadsPerBlock": 1024,
            "sharedMemPerBlock": 48 << 10,
            "warpSize": 32,
        }

    def deviceGetAttribute(self, attribute, device):
        # The keys are values of `cudaDeviceAttr`.
        names = {1: "maxThreadsPerBlock", 8: "sharedMemPerBlock", 10: "warpSize", 16: "multiProcessorCount"}
        names |= {75: "major", 76: "minor"}
        return self.getDeviceProperties(device).get(names.get(attribute), 0)

    def runtimeGetVersion(self):
        major, minor = sys.modules["cupy"].cuda.nvrtc.getVersion()
        return 1000 * major + 10 * minor

    driverGetVersion = runtimeGetVersion

    def _allocate(self, size, device):
        if size > _MEMORY_BYTES:
            raise CudaError(_OUT_OF_MEMORY)
        memory = emulator.guarded(size, "uint8")
        self._allocations[memory.ctypes.data] = memory
        self._gpus.place(memory.ctypes.data, size, device)
        return memory.ctypes.data

    def malloc(self, size):
        return self._allocate(size, self.getDevice())

    def hostAlloc(self, size, flags):
        return self._allocate(size, None)

    def free(self, address, is_finalizing=sys.is_finalizing):
        if not is_finalizing():
            self._double.finish()
            self._gpus.forget(address)
            self._allocations.pop(address, None)

    freeHost = free

    def pointerGetAttributes(self, address):
        region = self._gpus.region_of(address)
        device = _NO_DEVICE if region is None else region.device or 0
        return sys.modules[_RUNTIME].PointerAttributes(device, address, address, self.pointerGetMemoryType(address))

    def pointerGetMemoryType(self, address):
        region = self._gpus.region_of(address)
        return _UNREGISTERED_MEMORY if region is None else _PINNED_MEMORY if region.device is None else _DEVICE_MEMORY

    def memcpy(self, destination, source, size, kind):
        self.memcpyAsync(destination, source, size, kind, 0)
        self._gpus.wait_for_stream(0)

    def memcpyAsync(self, destination, source, size, kind, stream):
        memory = self.pointerGetMemoryType(source)
        # Pageable bytes are taken at once. They may lie where a lender's tensor was, which still counts as a GPU's.
        if memory == _UNREGISTERED_MEMORY or (kind == _HOST_TO_DEVICE and memory != _PINNED_MEMORY):
            source = ctypes.string_at(source, size)
        self._gpus.queue(stream, lambda: ctypes.memmove(destination, source, size))
        if kind == _DEVICE_TO_HOST and self.pointerGetMemoryType(destination) != _PINNED_MEMORY:
            self._double.synchronisations.append("memcpy")
            self._gpus.wait_for_stream(stream)

    def memset(self, address, value, size):
        self.memsetAsync(address, value, size, 0)

    def memsetAsync(self, address, value, size, stream):
        self._gpus.queue(stream, lambda: ctypes.memset(address, value, size))

    def deviceSynchronize(self):
        self._double.synchronisations.append("deviceSynchronize")
        self._gpus.wait_for_device(self.getDevice())

    def streamCreateWithFlags(self, flags=0, priority=0):
        return self._gpus.new_stream(blocking=not flags & _NON_BLOCKING)

    streamCreate = streamCreateWithPriority = streamCreateWithFlags

    def streamSynchronize(self, stream):
        self._double.synchronisations.append("streamSynchronize")
        self._gpus.wait_for_stream(stream)

    def streamQuery(self, stream):
        return 0 if self._gpus.stream(stream).mark().is_reached() else _NOT_READY

    def streamWaitEvent(self, stream, event):
        self._gpus.queue(stream, self._marks[event].wait)

    def eventCreateWithFlags(self, flags=0):
        event = next(self._gpus.handles)
        self._event_devices[event] = self.getDevice()
        return event

    eventCreate = eventCreateWithFlags

    def eventRecord(self, event, stream):
        if self._event_devices[event] != self._gpus.stream(stream).device:
            raise CudaError(pretend_gpus.INVALID_HANDLE)
        self._marks[event] = self._gpus.mark(stream)

    def eventSynchronize(self, event):
        self._double.synchronisations.append("eventSynchronize")
        if event in self._marks:
            self._marks[event].wait()

    def eventQuery(self, event):
        return 0 if event not in self._marks or self._marks[event].is_reached() else _NOT_READY

    def streamIsCapturing(self, stream):
        return self._gpus.stream(stream).graph is not None

    def streamBeginCapture(self, stream, mode=None):
        self._gpus.stream(stream).graph = pretend_gpus.Graph()

    def streamEndCapture(self, stream):
        capturing = self._gpus.stream(stream)
        graph, capturing.graph = capturing.graph, None
        self._gpus.graphs[id(graph)] = graph
        return id(graph)

    def graphInstantiate(self, graph):
        self._gpus.graphs[graph].handles += 1
        return graph

    def graphLaunch(self, graph, stream):
        for work in self._gpus.graphs[graph].work:
            self._gpus.queue(stream, work)

    def graphDestroy(self, graph):
        self._gpus.graphs[graph].release()

    graphExecDestroy = graphDestroy

    def _do_nothing(self, *arguments):
        pass

    _ensure_context = streamDestroy = eventDestroy = _do_nothing


class _Driver:
    """Replaces the functions of the same names in CuPy's `driver` module."""

    def __init__(self, double):
        self._double, self._gpus = double, double.gpus
        self._modules = {}
        self._functions = {}

    def moduleLoadData(self, cubin):
        handle = next(self._gpus.handles)
        self._modules[handle] = Load(self._gpus.current.device, self._double._compiling.source)
        self._double.loads.append(self._modules[handle])
        return handle

    def moduleUnload(self, module):
        pass

    def moduleGetFunction(self, module, name):
        handle = next(self._gpus.handles)
        self._functions[handle] = (self._modules[module], name)
        return handle

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_mem, stream, params_address, extra):
        double = self._double
        error, double._launch_error = double._launch_error, None
        if error:
            raise error
        module, name = self._functions[function]
        launch = Launch(name, (gx, gy, gz), (bx, by, bz), shared_mem, stream, self._gpus.current.device)
        if not module.device == self._gpus.stream(stream).device == launch.device:
            raise CudaError(pretend_gpus.INVALID_HANDLE)
        double.launches.append(launch)
        try:
            kernel = emulator.Kernel(module.source, name)
        except emulator.BuildError as failure:
            return double.failures.append(failure)
        addresses = (ctypes.c_void_p * len(kernel.parameter_sizes)).from_address(params_address)
        values = list(map(ctypes.string_at, addresses, kernel.parameter_sizes))
        self._gpus.queue(stream, functools.partial(self._run, kernel, launch, values, len(double.launches)))

    def _run(self, kernel, launch, values, seed):
        words = [int(word) for value in values for word in np.frombuffer(value, np.uint64, len(value) // 8)]
        try:
            for address in filter(_ADDRESSES.__contains__, words):
                region = self._gpus.region_of(address)
                if region is None or region.device not in (None, launch.device):
                    raise emulator.KernelFault(f"{launch} cannot reach {address:#x}, in {region or 'host memory'}")
            pointers = (ctypes.c_char_p * len(values))(*values)
            kernel.launch_raw(launch.grid, launch.block, ctypes.addressof(pointers), launch.shared_mem, seed)
        except emulator.KernelFault as failure:
            self._double.failures.append(failure)


class _UserObjects:
    """The three functions of libcuda that tie memory to a graph, as C functions with the prototypes of cuda.h."""

    def __init__(self, gpus):
        handle, out, count = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint
        graphs, destructors = {}, {}

        @ctypes.CFUNCTYPE(ctypes.c_int, handle, ctypes.POINTER(ctypes.c_int), handle, out, handle, handle)
        def capture_info(stream, status, capture_id, graph_out, dependencies, dependency_count):
            graph = gpus.stream(stream).graph
            graphs[id(graph)], status[0], graph_out[0] = graph, 1, id(graph)
            return 0

        @ctypes.CFUNCTYPE(ctypes.c_int, out, handle, handle, count, count)
        def create(object_out, argument, destroy, references, flags):
            object_out[0] = next(gpus.handles)
            destructors[object_out[0]] = functools.partial(ctypes.CFUNCTYPE(None, handle)(destroy), argument)
            return int((references, flags) != (1, 1))

        @ctypes.CFUNCTYPE(ctypes.c_int, handle, handle, count, count)
        def retain(graph, user_object, references, flags):
            if (references, flags) == (1, 1):  # Unless the caller's reference is moved, the object never dies.
                graphs[graph].destructors.append(destructors[user_object])
            return 0

        self.cuStreamGetCaptureInfo_v2, self.cuUserObjectCreate = capture_info, create
        self.cuGraphRetainUserObject = retain


def install(capabilities=((9, 0), (8, 0))) -> Double:
    """Imports CuPy on top of a pretend machine that has one GPU of each compute capability."""
    if _RUNTIME in sys.modules:
        raise RuntimeError("install() must be called before CuPy is imported")
    double = Double(capabilities)
    stand_ins = {_RUNTIME: _Runtime(double), _DRIVER: _Driver(double)}
    loader = importlib.machinery.ExtensionFileLoader
    execute = loader.exec_module

    def execute_and_replace(self, module):
        execute(self, module)
        if module.__name__ in stand_ins:
            cython_exports.replace(module, stand_ins.pop(module.__name__), _with_cupys_errors)

    _preload_nvrtc()
    loader.exec_module = execute_and_replace
    try:
        import cupy
    finally:
        loader.exec_module = execute
    _watch_pool(cupy, double)
    _watch_compiler(cupy.cuda.compiler, double)
    cupy_kernels.replace(cupy, double.gpus)
    user_objects = _UserObjects(double.gpus)
    capture._libcuda = lambda: user_objects
    _installed.append(double)
    return double


def take_failures() -> list[Exception]:
    """Returns the kernels' faults since the last call."""
    (double,) = _installed
    double.finish()
    failures, double.failures = double.failures, []
    return failures


def _watch_pool(cupy, double):
    """The pool hands out used memory. Each block is poisoned first, in the order of its stream."""

    def allocate(size):
        double.mallocs.append(size)
        block = cupy.get_default_memory_pool().malloc(size)
        block.memset_async(0xFF, size)
        return block

    cupy.cuda.set_allocator(allocate)


def _preload_nvrtc():
    """CuPy 13 does not look for NVRTC among pip's packages, but uses one that is already loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
    except ImportError:
        return
    load_nvidia_dynamic_lib("nvrtc")


def _with_cupys_errors(function):
    def call(*arguments):
        try:
            return function(*arguments)
        except CudaError as error:
            raise sys.modules[_RUNTIME].CUDARuntimeError(error.status) from None

    return call


def _watch_compiler(compiler, double):
    """Notes the source behind each cubin, whether it comes from NVRTC or from the disk cache."""
    compile_or_fetch, run_nvrtc = compiler._compile_module_with_cache, compiler._NVRTCProgram.compile

    @functools.wraps(compile_or_fetch)
    def remember_source(source, *args, **kwargs):
        double._compiling.source = source
        return compile_or_fetch(source, *args, **kwargs)

    @functools.wraps(run_nvrtc)
    def record_compile(program, options=(), *args, **kwargs):
        if program.src:  # CuPy also compiles an empty program, to learn NVRTC's version for its cache key
            architecture = next(option for option in options if option.startswith("-arch="))
            double.compiles.append(Compile(architecture.removeprefix("-arch="), program.src))
        return run_nvrtc(program, options, *args, **kwargs)

    compiler._compile_module_with_cache = remember_source
    compiler._NVRTCProgram.compile = record_compile


def lend(capsule, size: int, device_id: int, label: int | None = None):
    """Moves the CPU memory of an unused DLPack capsule to a GPU, which the capsule may call by another `label`."""
    name = dlpack._capsule_name(capsule)
    tensor = dlpack._capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
    (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = (_DLPACK_CUDA, device_id if label is None else label)
    for double in _installed:
        double.gpus.place(dlpack._word_at(tensor).value, size, device_id)
    return capsule


def on_device(obj, device_id: int = 0, label: int | None = None):
    """Presents a CPU array or tensor, without copying it, as another library's array on a GPU."""
    return _ForeignArray(obj, device_id, device_id if label is None else label)


class _ForeignArray:
    def __init__(self, array, device_id, label):
        self._array, self._device_id, self._label = array, device_id, label
        self.streams = []  # the stream that each consumer said it would use

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self._label

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared, on the device where it is")
        self.streams.append(stream)
        options = {} if max_version is None else {"max_version": max_version}
        return lend(self._array.__dlpack__(**options), self._array.nbytes, self._device_id, self._label)
