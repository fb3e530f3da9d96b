"""One pass of a loss, and the four steps of calling it: describe, allocate, run, confirm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

from cupy_rnnt._core import checks, halves, limits
from cupy_rnnt._core.interfaces import Array, Backend, Device, HostArray, Lattice
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.problem import TRANSCRIPTS, Problem
from cupy_rnnt._core.specs import FLOAT_SIZES, INTEGER_SIZES, Spec, Specs

Described = TypeVar("Described")
Taken = TypeVar("Taken", contravariant=True)

OPTIONAL_INPUTS = ("bias", "band_starts", "seed", "gaps")


@dataclass
class Buffers(Generic[Array]):
    """A call's arrays, by name. An optional input that was not given is absent."""

    inputs: dict[str, Array]
    results: dict[str, Array]
    on_host: dict[str, HostArray]  # The inputs that came from there, and all that the operation keeps there.

    def reader(self, device: Device[Array]) -> checks.Read:
        return lambda name: self.on_host[name] if name in self.on_host else device.to_host(self.inputs[name])


class Run(Protocol[Taken]):
    def __call__(self, backend: Backend[Array, Lattice], problem: Taken, buffers: Buffers[Array]) -> None: ...


class Needs(Protocol):
    def __call__(self, backend: Backend[Array, Lattice], problem: Problem) -> int: ...


@dataclass(frozen=True, eq=False)
class Operation(Generic[Described]):
    """A front end needs nothing else to offer a pass, to trace it and to differentiate it.

    The first input of ``backward`` is the gradient of the first result here. Its other inputs are inputs or results
    here, by name, and are what must be saved. Its results are named after the inputs whose gradients they are.
    """

    name: str
    inputs: tuple[str, ...]
    options: tuple[str, ...]
    outputs: tuple[str, ...]
    check: Callable[[Specs, Options], None] | None  # Raises the errors about shapes. None trusts the forward pass.
    describe: Callable[[Specs, Options], Described]  # This and the next accept symbolic sizes.
    results: Callable[[Described], Specs]
    run: Run[Described]
    needed_bytes: Needs | None = None  # About the least memory beyond the inputs. A backward pass needs its results.
    advice: Callable[[Described], str] | None = None  # A way out of a lack of memory, beside the usual ones.
    backward: Operation[Any] | None = None
    on_host: tuple[str, ...] = ()  # Inputs and results that stay in the host's memory, whatever the device.
    waits: Literal["never", "to check", "always"] = "to check"  # For a GPU. Packed rows always make it wait.
    returns_lattice: bool = False  # Whether a result has the lattice's shape, which packed rows take from lengths.
    returns_lists: bool = False  # Whether only ``run`` knows the results' length, and so makes them itself.


def execute(
    operation: Operation[Any],
    backend: Backend[Array, Lattice],
    given: Mapping[str, object],
    options: Options,
    out: dict[str, Array] | None = None,
) -> Buffers[Array]:
    """Run into new buffers, or into ``out``. Call it inside the backend's scope."""
    device = backend.device
    problem, buffers = described(operation, device, given, options)

    checking = isinstance(problem, Problem) and problem.options.check
    checks_first = backend.checks_first or options.piece_frames  # The host cuts the pieces, by the values.
    if isinstance(problem, Problem):
        if problem.packed:
            problem = checks.measure_packed(problem, buffers.reader(device), trim=not operation.returns_lattice)
        if checking and checks_first:
            checks.check_values(problem, buffers.reader(device))

    try:
        if operation.needed_bytes and limits.cells(problem) > limits.LARGE_CELLS:
            backend.check_size(problem, functools.partial(operation.needed_bytes, backend), buffers.reader(device))
        for name, spec in operation.results(problem).items():
            if name in operation.on_host:
                buffers.on_host[name] = np.zeros(*spec)
            else:
                buffers.results[name] = out[name] if out else backend.allocate(*spec)
        operation.run(backend, problem, buffers)
    except Exception as error:
        if limits.is_lack_of_memory(error):
            raise explained_lack(error, operation, backend, problem) from None
        raise

    # Kernels are safe on any values, so a GPU starts on them at once, and the host looks only if they found cause.
    if checking and not checks_first and backend.met_odd_values():
        checks.check_values(problem, buffers.reader(device))
    return buffers


def explained_lack(
    error: Exception, operation: Operation[Any], backend: Backend[Array, Lattice], problem: Any
) -> Exception:
    advice = f"{limits.WAY_OUT} {operation.advice(problem)}" if operation.advice else limits.WAY_OUT
    if isinstance(error, limits.TooLarge):
        return limits.refusal(problem, error, advice)
    if operation.needed_bytes is None:
        return limits.explained(error, limits.gradient_need(operation.results(problem)), advice)
    return limits.explained(error, limits.lattice_need(problem, operation.needed_bytes(backend, problem)), advice)


def described(
    operation: Operation[Described], device: Device[Array], given: Mapping[str, object], options: Options
) -> tuple[Described, Buffers[Array]]:
    """Take in the arrays, and check all that their types and shapes show."""
    inputs: dict[str, Array] = {}
    on_host: dict[str, HostArray] = {}
    specs: dict[str, Spec] = {}
    for name in operation.inputs:
        value = given.get(name)
        if value is None and (name in OPTIONAL_INPUTS or name == "upstream"):  # Without an upstream, it is 1.
            continue
        array: Any = device.adopt(name, value)
        from_host = isinstance(array, np.ndarray)
        if name in operation.on_host:
            on_host[name] = array if from_host else device.to_host(array)
            continue
        spec = Spec(array.shape, halves.name_of(array.dtype)) if from_host else device.spec(array)
        if name in TRANSCRIPTS:
            if spec.dtype not in INTEGER_SIZES:
                array, from_host = _empty_integers(name, spec, value), True
                spec = Spec(array.shape, "int64")
        elif name == "gaps":
            if spec.dtype != "bool":
                array, from_host = _empty_gaps(spec, value), True
                spec = Spec(array.shape, "bool")
        elif operation.check is not None:
            _check_floats(name, spec, device.gpu if from_host else None)
        if from_host:
            on_host[name], array = array, device.to_device(array)
        inputs[name], specs[name] = array, spec
    if operation.check is not None:
        operation.check(specs, options)
    return operation.describe(specs, options), Buffers(inputs, {}, on_host)


def _check_floats(name: str, spec: Spec, missing_from_gpu: int | None) -> None:
    if missing_from_gpu is not None:
        raise ValueError(f"{name} is on the CPU, but the first argument is on GPU {missing_from_gpu}. Move it there.")
    if spec.dtype not in FLOAT_SIZES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64; got {spec.dtype}. Convert it.")


def _empty_gaps(spec: Spec, value: object) -> HostArray:
    if 0 in spec.shape:
        return np.empty((0, 0) if spec.shape == (0,) else spec.shape, bool)
    raise TypeError(
        f"gaps must hold booleans; got {type(value).__name__ if spec.dtype == 'object' else spec.dtype}. It is a mask "
        "[B, U + 1], not a list of positions: start from False, and set gaps[b, u] = True."
    )


def _empty_integers(name: str, spec: Spec, value: object) -> HostArray:
    """An empty list has no type of its own, and no second axis. Anything else must hold integers."""
    if 0 in spec.shape:
        return np.empty((0, 0) if name == "targets" and spec.shape == (0,) else spec.shape, np.int64)
    relative = " Lengths are counts: if yours are relative, multiply them by the padded length and round."
    raise TypeError(
        f"{name} must hold integers; got {type(value).__name__ if spec.dtype == 'object' else spec.dtype}."
        + (relative if name.endswith("lengths") else " Convert it to an integer array.")
    )
