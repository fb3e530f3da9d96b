"""The calls of ``python -m cupy_rnnt``: they reach every kernel, and notice when one is wrong."""

import functools

import pytest
import torch

import cupy_rnnt
from cupy_rnnt import _self_check
from cupy_rnnt.__main__ import _with_cupy, _with_torch
from cupy_rnnt._cuda.kernels import KERNELS
from cupy_rnnt._cuda.source import source_of
from support import emulator, torch_double
from support.front_ends import all_backends, as_cupy_passes, emulated_launch, on_emulator

needs_emulator = pytest.mark.skipif(not emulator.is_supported(), reason="needs the emulator")


def faults_with(launch, compute=_self_check.with_arrays):
    def emulated(call):
        with on_emulator(launch=launch):
            return compute(call)

    return _self_check.faults(emulated)


COMPUTES = {
    "emulator": _self_check.with_arrays,
    "torch-emulator": _with_torch("cpu"),
    "cupy": _with_cupy(0),
    "torch-cuda": _with_torch("cuda"),
}


@pytest.mark.parametrize("chosen", [backend for backend in all_backends() if backend.name in COMPUTES], ids=repr)
def test_every_kernel_agrees_with_numpy(chosen):
    def on_backend(call):
        with chosen.active():
            return COMPUTES[chosen.name](call)

    assert _self_check.faults(on_backend) == []


@needs_emulator
def test_every_kernel_is_launched_and_passes_in_both_types():
    variants = set()

    def launch(variant, *rest):
        variants.add(variant)
        emulated_launch(variant, *rest)

    assert faults_with(launch, _with_torch("cpu")) == []
    for name, kernel in KERNELS.items():
        types = {variant.stored for variant in variants if variant.name == name}
        floats = {"float16"} if name in ("split_upstream", "weigh_rows") else {"float32", "float16"}
        assert types >= (floats if "stored" in kernel.compiled else {None}), name


@needs_emulator
@pytest.mark.parametrize("error", [0, 0.01])
def test_tf32_passes_and_a_worse_matmul_does_not(monkeypatch, error):
    compute, joiners = _with_torch("cpu"), [name for name in cupy_rnnt.__all__ if name.startswith("joint_")]
    monkeypatch.setattr(_self_check, "_TOLERANCES", {"float32": _self_check._TOLERANCES["float32"]})
    _self_check._rounded("float32")  # The expected values are NumPy's, and not the emulator's.
    with on_emulator():
        assert not _self_check.multiplies_in_tf32(compute)
    with on_emulator(), torch_double.tf32(1 + error):
        assert _self_check.multiplies_in_tf32(compute)
        assert bool(_self_check.faults(compute, joiners)) == bool(error)


@needs_emulator
@pytest.mark.parametrize(
    ("name", "right", "wrong", "reported"),
    [
        ("backtrace", "frames[first_label + u] = t;", "frames[first_label + u] = t + (u == 33);", "alignment"),
        ("additive_weigh", "tokens / sums[index]", "1.001 * tokens / sums[index]", "additive joiner in float32"),
    ],
)
def test_a_wrong_kernel_is_reported(name, right, wrong, reported):
    @functools.cache
    def planted(variant):
        assert right in source_of(variant)
        return emulator.Kernel(source_of(variant).replace(right, wrong), name)

    def launch(variant, grid, threads, arguments, shared):
        if variant.name != name:
            return emulated_launch(variant, grid, threads, arguments, shared)
        return planted(variant).launch(grid, (threads,), as_cupy_passes(arguments), shared)

    found = faults_with(launch)
    assert found
    assert all(reported in fault and " is off by " in fault for fault in found), found


def test_a_setting_that_allows_tf32_is_seen(monkeypatch):
    assert not _self_check.allows_tf32()
    with monkeypatch.context() as patch:
        patch.setenv("CUPY_TF32", "1")
        assert _self_check.allows_tf32()
    torch.set_float32_matmul_precision("high")
    try:
        assert _self_check.allows_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")
