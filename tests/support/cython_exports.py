"""Points the C functions that a Cython module exports in `__pyx_capi__` at an object's methods of the same names."""

import ctypes
import itertools

from support.emulator.build import build_library

_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}

# A ctypes callback cannot raise. It leaves its exception with `fail`, and a native wrapper raises that.
_WRAPPERS_HEAD = """
#include <stddef.h>
#include <stdint.h>
using Object = void*;
extern "C" {
Object PyObject_Type(Object);
void PyErr_SetObject(Object type, Object value);
void Py_IncRef(Object);
void Py_DecRef(Object);
}
static thread_local Object error;

extern "C" void fail(Object exception) { Py_IncRef(error = exception); }

static bool raised() {
  Object exception = error;
  if (!exception) return false;
  error = nullptr;
  Object type = PyObject_Type(exception);
  PyErr_SetObject(type, exception);
  Py_DecRef(type);
  Py_DecRef(exception);
  return true;
}
"""
_WRAPPER = """
extern "C" {{
{result} (*callback_{name})({parameters});
{result} wrapper_{name}({parameters}) {{
  {result} result = callback_{name}({arguments});
  return raised() ? {failure} : result;
}}
}}
"""


def _python_api(name, result, *parameters):
    # A private prototype: setting `argtypes` on `ctypes.pythonapi` would affect every other user of it.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_set_capsule_pointer = _python_api("PyCapsule_SetPointer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_keep_for_ever = _python_api("Py_IncRef", None, ctypes.py_object)


def replace(module, stand_in, decorate):
    """Call it once the module has loaded, and before any other has copied its pointers."""
    capsules = {name: capsule for name, capsule in module.__pyx_capi__.items() if hasattr(stand_in, name)}
    signatures = {name: _signature(capsule) for name, capsule in capsules.items()}
    source = _WRAPPERS_HEAD + "".join(_wrapper_source(name, *signature) for name, signature in signatures.items())
    library = ctypes.PyDLL(str(build_library(source)))
    for name, (result, parameters) in signatures.items():
        function = decorate(getattr(stand_in, name))
        callback = _callback(function, result, parameters, library.fail)
        ctypes.c_void_p.in_dll(library, f"callback_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
        _set_capsule_pointer(capsules[name], ctypes.cast(library[f"wrapper_{name}"], ctypes.c_void_p))
        setattr(module, name, function)


def _signature(capsule):
    """The C types of a function's result and parameters, after which Cython names its capsule."""
    result, _, parameters = _capsule_name(capsule).decode().removesuffix(")").partition("(")
    # From `__pyx_skip_dispatch` on, parameters are Cython's own. The calling convention lets us ignore them.
    parameters = list(itertools.takewhile(_C_TYPES.__contains__, parameters.split(", ")))
    return "PyObject *" if result.endswith("*") else result.strip(), parameters


def _wrapper_source(name, result, parameters):
    arguments = [f"argument{position}" for position in range(len(parameters))]
    declarations = [f"{c_type} {argument}" for c_type, argument in zip(parameters, arguments, strict=True)]
    fields = {"parameters": ", ".join(declarations), "arguments": ", ".join(arguments)}
    failure = -1 if result == "int" else 0
    return _WRAPPER.format(name=name, result=result, failure=failure, **fields).replace("PyObject *", "Object")


def _callback(function, result, parameters, fail):
    def call(*arguments):
        try:
            return function(*arguments)
        except Exception as error:
            fail(ctypes.py_object(error))
            return 0

    callback = ctypes.PYFUNCTYPE(_C_TYPES[result], *(_C_TYPES[parameter] for parameter in parameters))(call)
    _keep_for_ever(callback)  # CuPy frees its memory and modules while the interpreter shuts down
    return callback
