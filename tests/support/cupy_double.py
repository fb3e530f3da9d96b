"""A test double of CuPy's driver layer: CuPy's own host code runs, and its launches land on the emulator.

    double = cupy_double.install()
    import cupy

CuPy's Cython modules reach CUDA through the C function pointers that two of them export in `__pyx_capi__`.
`install` replaces those as the two load, before any other module has copied them. That cannot be undone, so
use it in a subprocess, with a `CUPY_CACHE_DIR` of its own. CuPy's own kernels (`fill`, `sum`, `astype`,
copying a strided array) cannot be emulated, and end up in `failures`.
"""

import ctypes
import functools
import importlib.machinery
import itertools
import sys
import threading
import traceback
from typing import NamedTuple

from support import emulator
from support.emulator.build import build_library

_RUNTIME = "cupy_backends.cuda.api.runtime"
_DRIVER = "cupy_backends.cuda.api.driver"

# Constants of CUDA and DLPack.
_DEVICE_TO_HOST = 2
_UNREGISTERED_MEMORY = 0
_ERROR_INVALID_DEVICE = 101
_DLPACK_CUDA = 2
_DEVICE_FIELD_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}

# A ctypes callback cannot raise, so the few calls that must be able to fail go through native code, which
# raises the exception that the callback returns.
_RAISING_WRAPPER = """
using Object = void*;
extern "C" {{
Object PyObject_Type(Object);
void PyErr_SetObject(Object type, Object value);
void Py_DecRef(Object);
extern char _Py_NoneStruct;

Object (*callback)({parameters});

Object wrapper({parameters}) {{
  Object error = callback({arguments});
  if (error == &_Py_NoneStruct) return error;
  Object type = PyObject_Type(error);
  PyErr_SetObject(type, error);
  Py_DecRef(type);
  Py_DecRef(error);
  return nullptr;
}}
}}
"""
_MAY_RAISE = ("launchKernel", "setDevice")


def _python_api(name, result, *parameters):
    # A private prototype: setting `argtypes` on `ctypes.pythonapi` would affect every other user of it.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_set_capsule_pointer = _python_api("PyCapsule_SetPointer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_keep_for_ever = _python_api("Py_IncRef", None, ctypes.py_object)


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


class _ThreadState(threading.local):
    device = 0  # as in CUDA, each thread has its own current device
    source = None  # what CuPy is compiling or fetching from its cache


class Double:
    """The pretend machine, and a record of what CuPy has asked of it. Each record is a list."""

    def __init__(self, capabilities):
        self.capabilities = tuple(capabilities)
        self.launches: list[Launch] = []
        self.compiles: list[Compile] = []  # by NVRTC, so not those found in a cache
        self.loads: list[Load] = []
        self.mallocs: list[int] = []  # in bytes
        self.synchronisations: list[str] = []  # the name of each call that would wait for the device
        self.failures: list[Exception] = []  # a GPU would not report these at the launch either
        self.capturing = False  # whether every stream claims to be recording a graph
        self._thread = _ThreadState()
        self._launch_error = None

    def fail_next_launch(self, status: int = 701, name: str = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES") -> None:
        """Makes the next launch raise a `CUDADriverError`, without running or being recorded."""
        error_type = sys.modules[_DRIVER].CUDADriverError
        # Its constructor would ask the real driver for the message.
        self._launch_error = error_type.__new__(error_type, name)
        self._launch_error.status = status


class _Runtime:
    """Replaces the functions of the same names in CuPy's `runtime` module. All work is done at once."""

    def __init__(self, double):
        self._double = double
        self._allocations = {}
        self._handles = itertools.count(0x1000, 0x10)  # clear of 0, 1 and 2, which name the default streams

    def getDeviceCount(self):
        return len(self._double.capabilities)

    def getDevice(self):
        return self._double._thread.device

    def setDevice(self, device):
        if not 0 <= device < self.getDeviceCount():
            raise sys.modules[_RUNTIME].CUDARuntimeError(_ERROR_INVALID_DEVICE)
        self._double._thread.device = device

    def getDeviceProperties(self, device):
        major, minor = self._double.capabilities[device]
        return {
            "name": f"Emulated sm_{major}{minor}".encode(),
            "major": major,
            "minor": minor,
            "totalGlobalMem": 16 << 30,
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

    def malloc(self, size):
        self._double.mallocs.append(size)
        return self.hostAlloc(size, 0)

    def hostAlloc(self, size, flags):
        memory = emulator.guarded(size, "uint8")
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, address):
        self._allocations.pop(address, None)

    freeHost = free

    # CuPy 14 uses the first of these, and CuPy 13 the second, to ask whether a NumPy array is pinned.
    def pointerGetMemoryType(self, address):
        return _UNREGISTERED_MEMORY

    def pointerGetAttributes(self, address):
        return sys.modules[_RUNTIME].PointerAttributes(self.getDevice(), 0, address, _UNREGISTERED_MEMORY)

    def memcpy(self, destination, source, size, kind):
        if kind == _DEVICE_TO_HOST:
            self._double.synchronisations.append("memcpy")
        ctypes.memmove(destination, source, size)

    def memcpyAsync(self, destination, source, size, kind, stream):
        ctypes.memmove(destination, source, size)

    def memset(self, address, value, size):
        ctypes.memset(address, value, size)

    def memsetAsync(self, address, value, size, stream):
        ctypes.memset(address, value, size)

    def deviceSynchronize(self):
        self._double.synchronisations.append("deviceSynchronize")

    def streamSynchronize(self, stream):
        self._double.synchronisations.append("streamSynchronize")

    def eventSynchronize(self, event):
        self._double.synchronisations.append("eventSynchronize")

    def _new_handle(self, *options):
        return next(self._handles)

    streamCreate = streamCreateWithFlags = streamCreateWithPriority = _new_handle
    eventCreate = eventCreateWithFlags = _new_handle

    def _do_nothing(self, *arguments):
        pass

    _ensure_context = streamDestroy = streamWaitEvent = eventDestroy = eventRecord = _do_nothing

    def _zero(self, handle):
        return 0

    streamQuery = eventQuery = _zero

    def streamIsCapturing(self, stream):
        return self._double.capturing


class _Driver:
    """Replaces the functions of the same names in CuPy's `driver` module."""

    def __init__(self, double):
        self._double = double
        self._modules = {}
        self._functions = {}
        self._handles = itertools.count(1)

    def moduleLoadData(self, cubin):
        handle = next(self._handles)
        self._modules[handle] = Load(self._double._thread.device, self._double._thread.source)
        self._double.loads.append(self._modules[handle])
        return handle

    def moduleUnload(self, module):
        pass

    def moduleGetFunction(self, module, name):
        handle = next(self._handles)
        self._functions[handle] = (self._modules[module], name)
        return handle

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_mem, stream, params_address, extra):
        double = self._double
        error, double._launch_error = double._launch_error, None
        if error:
            raise error
        module, name = self._functions[function]
        launch = Launch(name, (gx, gy, gz), (bx, by, bz), shared_mem, stream, double._thread.device)
        double.launches.append(launch)
        try:
            if module.device != launch.device:
                raise emulator.KernelFault(f"{launch} uses a function loaded on device {module.device}")
            kernel = emulator.Kernel(module.source, name)
            kernel.launch_raw(launch.grid, launch.block, params_address, shared_mem, len(double.launches))
        except (emulator.KernelFault, emulator.BuildError) as failure:
            double.failures.append(failure)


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
            _replace_functions(module, stand_ins.pop(module.__name__), double)

    _preload_nvrtc()
    loader.exec_module = execute_and_replace
    try:
        import cupy
    finally:
        loader.exec_module = execute
    # The pool would hand out used memory, neither poisoned nor next to a guard page, and hide allocations.
    cupy.cuda.set_allocator(None)
    _watch_compiler(cupy.cuda.compiler, double)
    return double


def _preload_nvrtc():
    """CuPy 13 does not look for NVRTC among pip's packages, but uses one that is already loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
    except ImportError:
        return
    load_nvidia_dynamic_lib("nvrtc")


def _replace_functions(module, stand_in, double):
    for name, capsule in module.__pyx_capi__.items():
        function = getattr(stand_in, name, None)
        if function is not None:
            # Cython names each capsule after the C signature of its function.
            signature = _capsule_name(capsule).decode()
            _set_capsule_pointer(capsule, _c_function(function, signature, name in _MAY_RAISE, double))
            setattr(module, name, function)


def _c_function(function, signature, may_raise, double):
    """The address of a C function with this signature that calls the Python `function`."""
    result, _, parameters = signature.removesuffix(")").partition("(")
    # From `__pyx_skip_dispatch` on, parameters are Cython's own. The calling convention lets us ignore them.
    parameters = list(itertools.takewhile(_C_TYPES.__contains__, parameters.split(", ")))
    result_type = ctypes.py_object if result.endswith("*") else _C_TYPES[result.strip()]

    def call(*arguments):
        try:
            return function(*arguments)
        except Exception as error:
            if may_raise:
                return error
            # Left to ctypes, this would return an undefined value to CuPy.
            traceback.print_exc()
            double.failures.append(error)
            return None if result_type is ctypes.py_object else 0

    callback = ctypes.PYFUNCTYPE(result_type, *(_C_TYPES[parameter] for parameter in parameters))(call)
    _keep_for_ever(callback)  # CuPy frees its memory and modules while the interpreter shuts down
    address = ctypes.cast(callback, ctypes.c_void_p)
    return _raising_wrapper(address, parameters) if may_raise else address


def _raising_wrapper(callback_address, parameters):
    names = [f"argument{position}" for position in range(len(parameters))]
    declarations = ", ".join(f"{c_type} {name}" for c_type, name in zip(parameters, names, strict=True))
    source = _RAISING_WRAPPER.format(parameters=declarations, arguments=", ".join(names))
    library = ctypes.CDLL(str(build_library(f"#include <stdint.h>\n{source}")))
    ctypes.c_void_p.in_dll(library, "callback").value = callback_address.value
    return ctypes.cast(library.wrapper, ctypes.c_void_p)


def _watch_compiler(compiler, double):
    """Notes the source behind each cubin, whether it comes from NVRTC or from the disk cache."""
    compile_or_fetch, run_nvrtc = compiler._compile_module_with_cache, compiler._NVRTCProgram.compile

    @functools.wraps(compile_or_fetch)
    def remember_source(source, *args, **kwargs):
        double._thread.source = source
        return compile_or_fetch(source, *args, **kwargs)

    @functools.wraps(run_nvrtc)
    def record_compile(program, options=(), *args, **kwargs):
        if program.src:  # CuPy also compiles an empty program, to learn NVRTC's version for its cache key
            architecture = next(option for option in options if option.startswith("-arch="))
            double.compiles.append(Compile(architecture.removeprefix("-arch="), program.src))
        return run_nvrtc(program, options, *args, **kwargs)

    compiler._compile_module_with_cache = remember_source
    compiler._NVRTCProgram.compile = record_compile


def relabel(capsule, device_id: int = 0):
    """Marks an unused DLPack capsule of CPU memory as being on a GPU, in place, and returns it."""
    name = _capsule_name(capsule)
    device_field = _capsule_pointer(capsule, name) + _DEVICE_FIELD_OFFSETS[name]
    (ctypes.c_int32 * 2).from_address(device_field)[:] = (_DLPACK_CUDA, device_id)
    return capsule


def on_device(obj, device_id: int = 0):
    """Presents a CPU array or tensor, without copying it, as another library's array on a GPU."""
    return _ForeignArray(obj, device_id)


class _ForeignArray:
    def __init__(self, array, device_id):
        self._array = array
        self._device_id = device_id
        self.streams = []  # the stream that each consumer said it would use

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self._device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared, on the device where it is")
        self.streams.append(stream)
        options = {} if max_version is None else {"max_version": max_version}
        return relabel(self._array.__dlpack__(**options), self._device_id)
