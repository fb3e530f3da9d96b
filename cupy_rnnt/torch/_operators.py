"""Each Operation as a ``torch.library`` operator, with its fake kernel and its autograd rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cupy_rnnt._core.options import LATER_OPTIONS, TYPES, Options, changed, plain_options
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._losses import additive, aligners, band, fused, stored
from cupy_rnnt._losses.operation import OPTIONAL_INPUTS, Operation, execute
from cupy_rnnt.torch import _devices, _private

Tensors = Mapping[str, Tensor | None]

_LIBRARY = torch.library.Library("cupy_rnnt", "DEF")  # type: ignore[no-untyped-call]
_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str", Sequence[int]: "int[]", Sequence[bool]: "bool[]"}
# An exported program that holds a backward operator finds its arguments by these names.
_SCHEMA_NAMES = {"duration_count": "durations", "ledger": "records", "row_counts": "factor"}


@dataclass(frozen=True)
class _Whole:
    """Options that autograd and torch.func pass on as one argument, since they spend time on each."""

    options: Options


class Operator:
    """Call it with tensors by name and options. It returns the results by name, less those that only backward reads.

    The dispatcher and its generated autograd wrapper cost more host time than the kernels of a small batch. So when
    nothing is there to see the operator, such as a compiler, a tracer, a mode or a tensor subclass, a call skips them.
    """

    def __init__(self, operation: Operation[Any]) -> None:
        self.operation, self.inputs, self.outputs = operation, operation.inputs, operation.outputs
        self.options = (*operation.options, *LATER_OPTIONS)
        self.saves = "save" in self.options
        self.backward = None if operation.backward is None else _operator_for(operation.backward)
        self.saved = () if self.backward is None else self.backward.inputs[1:]
        self.visible = tuple(name for name in self.outputs if name not in self.saved)
        # An operator's tags cannot depend on its arguments. So one that waits only to check has a twin that never does.
        self.capturable = self.registered = self._register(operation.name, waits=operation.waits != "never")
        if operation.waits == "to check":
            self.capturable = self._register(f"{operation.name}_unchecked", waits=False)
        self.direct = self._function(forward=self._forward)
        # The operator alone would refuse torch.func.grad, and give forward mode a derivative of 0.
        self.transformable = self._function(forward=self._transformed, setup_context=self._setup, jvp=_refuse_tangents)

    def __call__(self, given: Tensors, options: Options) -> dict[str, Tensor]:
        ordered = [*map(given.get, self.inputs)]
        tensors = [tensor for tensor in ordered if tensor is not None]
        if torch.compiler.is_compiling():
            # An exported program may be trained later.
            return self._dispatch(given, self._saving(options, _private.is_exporting() or _trains(tensors)))
        if _observed(tensors):
            _check_meta(self.inputs, given)
            if _private.transformed(tensors):  # Under vmap, a tensor does not tell whether it trains.
                results = self.transformable.apply(*ordered, _Whole(self._saving(options, True)))
                return dict(zip(self.outputs, results, strict=True))
            return self._dispatch(given, self._saving(options, _private.is_tracing() or _trains(tensors)))
        if _trains(tensors):
            results = self.direct.apply(*ordered, given, options._replace(save=True) if self.saves else options)
            return dict(zip(self.visible, results, strict=True))
        return self._run(given, options)

    def _saving(self, options: Options, save: bool) -> Options:
        return changed(options, save=True) if save and self.saves else options

    def _run(self, given: Tensors, options: Options) -> dict[str, Tensor]:
        first = given[self.inputs[0]]
        assert first is not None
        backend = _devices.backend_for(first)
        with backend.scope():
            buffers = execute(self.operation, backend, given, options)
        if isinstance(backend, CudaBackend) and not self.operation.on_host:
            return buffers.results
        results = {name: _devices.as_tensor(array, first.device) for name, array in buffers.results.items()}
        return {
            name: results[name] if name in results else torch.from_numpy(buffers.on_host[name]) for name in self.outputs
        }

    # The route through the dispatcher, where the arguments are one flat list.

    def _register(self, name: str, waits: bool) -> Any:
        arguments = [
            f"Tensor{'?' * (input in OPTIONAL_INPUTS)} {_SCHEMA_NAMES.get(input, input)}" for input in self.inputs
        ]
        for option in self.options:
            default = f"={Options._field_defaults[option]!r}" if option in LATER_OPTIONS else ""
            arguments.append(f"{_SCHEMA_TYPES[TYPES[option]]} {_SCHEMA_NAMES.get(option, option)}{default}")
        results = ", ".join(["Tensor"] * len(self.outputs))
        schema = f"{name}({', '.join(arguments)}) -> " + (f"({results})" if self.outputs[1:] else results)
        tags = (torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits)
        _LIBRARY.define(schema, tags=tags)  # type: ignore[no-untyped-call]
        # After a graph break at the operator, the compiler would trace into it.
        real = _private.untraced(lambda *flat: self._real(*flat))
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"cupy_rnnt::{name}", self._fake, lib=_LIBRARY)
        torch.library.register_autograd(
            f"cupy_rnnt::{name}", self._flat_backward, setup_context=self._flat_setup, lib=_LIBRARY
        )
        return getattr(torch.ops.cupy_rnnt, name).default

    def _dispatch(self, given: Tensors, options: Options) -> dict[str, Tensor]:
        ordered, first = [given.get(name) for name in self.inputs], given[self.inputs[0]]
        assert first is not None
        waits = options.check or first.dim() == 2 or any([t is not None and t.device != first.device for t in ordered])
        operator = self.registered if waits else self.capturable
        results = operator(*ordered, *[getattr(options, name) for name in self.options])
        return dict(zip(self.outputs, results if self.outputs[1:] else (results,), strict=True))

    def _named(self, flat: Sequence[Any]) -> tuple[dict[str, Any], Options]:
        named = dict(zip((*self.inputs, *self.options), flat, strict=False))  # Last arguments may be left out.
        return {name: named.pop(name) for name in self.inputs}, plain_options(named)

    def _flat(self, results: Mapping[str, Tensor]) -> Any:
        return tuple(results[name] for name in self.outputs) if self.outputs[1:] else results[self.outputs[0]]

    def _real(self, *flat: Any) -> Any:
        return self._flat(self._run(*self._named(flat)))

    def _fake(self, *flat: Any) -> Any:
        given, options = self._named(flat)
        specs = {name: Spec(tuple(t.shape), _devices.NAMES[t.dtype]) for name, t in given.items() if t is not None}
        problem, first = self.operation.describe(specs, options), given[self.inputs[0]]
        if self.operation.returns_lattice and problem.packed:
            problem = problem._replace(max_frames=torch.library.get_ctx().new_dynamic_size())
        length: Any = torch.library.get_ctx().new_dynamic_size() if self.operation.returns_lists else None
        results = {}
        for name, (shape, dtype) in self.operation.results(problem).items():
            device = "cpu" if name in self.operation.on_host else first.device
            shape = shape if length is None else (length, *shape[1:])
            results[name] = first.new_empty(shape, dtype=_devices.DTYPES[dtype], device=device)
        return self._flat(results)

    def _flat_setup(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = dict(zip(self.outputs, output if self.outputs[1:] else (output,), strict=True))
        self._remember(ctx, *self._named(inputs), results, self.outputs)

    def _flat_backward(self, ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        grads = self._gradients(ctx, upstream)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    # The two autograd functions, whose arguments are the tensors, for autograd to see, and then the rest.

    def _function(self, **methods: Any) -> Any:
        methods["backward"] = self._flat_backward
        members = {name: staticmethod(method) for name, method in methods.items()} | {"generate_vmap_rule": True}
        return type(f"cupy_rnnt_{self.operation.name}", (torch.autograd.Function,), members)

    def _forward(self, ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *_, given, options = arguments
        results = self._run(given, options)
        self._remember(ctx, given, options, results, self.visible)
        return tuple([results[name] for name in self.visible])

    def _transformed(self, *arguments: Any) -> tuple[Tensor, ...]:
        *ordered, whole = arguments
        return tuple(self._dispatch(dict(zip(self.inputs, ordered, strict=True)), whole.options).values())

    def _setup(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        *ordered, whole = inputs
        given, results = dict(zip(self.inputs, ordered, strict=True)), dict(zip(self.outputs, output, strict=True))
        self._remember(ctx, given, whole.options, results, self.outputs)

    def _remember(self, ctx: Any, given: Tensors, options: Options, results: Tensors, returned: Sequence[str]) -> None:
        if self.backward is None:
            return
        if returned[1:]:
            ctx.mark_non_differentiable(*[results[name] for name in returned[1:]])
            ctx.set_materialize_grads(False)  # Or backward would be handed zeros the size of the records.
        ctx.save_for_backward(*[results[name] if name in results else given.get(name) for name in self.saved])
        ctx.options = options

    def _gradients(self, ctx: Any, upstream: Tensor | None) -> list[Tensor | None]:
        """One for each input."""
        backward = self.backward
        if backward is None:
            raise RuntimeError("cupy_rnnt's losses have no second derivative: do not differentiate their gradient.")
        given, options = dict(zip(self.saved, ctx.saved_tensors, strict=True)), ctx.options
        wanted = dict(zip(self.inputs, ctx.needs_input_grad, strict=False))
        if upstream is None:  # A hook on an input must still get a tensor.
            return [torch.zeros_like(given[name]) if want else None for name, want in wanted.items()]
        if "wanted" in backward.options:
            options = changed(options, wanted=[wanted[name] for name in backward.outputs])
        given[backward.inputs[0]] = upstream
        grads = backward(given, options)
        return [grads[name] if want else None for name, want in wanted.items()]


def _refuse_tangents(ctx: Any, *tangents: Tensor | None) -> None:
    raise NotImplementedError("cupy_rnnt's losses have no forward-mode derivative: use backward or torch.func.grad.")


def _trains(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def _observed(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return True
    return (
        torch.overrides.has_torch_function(tensors)
        or _private.may_have_dispatch_mode()
        or _private.transformed(tensors)
        or _private.is_tracing()
    )


def _check_meta(names: Sequence[str], given: Tensors) -> None:
    """One meta tensor selects the fake kernel, whose empty results must not land on a real device."""
    devices = {name: tensor.device for name in names if (tensor := given.get(name)) is not None}
    for name, device in devices.items():
        if device.type == "meta" != devices[names[0]].type:
            raise ValueError(
                f"{name} is on the meta device and holds no values, but {names[0]} is on {devices[names[0]]}. "
                "Materialise it there first."
            )


_OPERATORS: dict[Operation[Any], Operator] = {}


def _operator_for(operation: Operation[Any]) -> Operator:
    return _OPERATORS.get(operation) or _OPERATORS.setdefault(operation, Operator(operation))


loss = _operator_for(stored.LOSS)
posteriors = _operator_for(stored.POSTERIORS)
paths = _operator_for(aligners.PATHS)
occupancy = _operator_for(stored.OCCUPANCY)
joint_loss = _operator_for(fused.LOSS)
joint_paths = _operator_for(aligners.JOINT_PATHS)
joint_occupancy = _operator_for(fused.OCCUPANCY)
additive_emissions = _operator_for(additive.EMISSIONS)
band_starts = _operator_for(band.BAND_STARTS)
released_aligners = {operation.name: _operator_for(operation) for operation in aligners.RELEASED}
