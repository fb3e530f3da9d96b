"""The checks of test_cupy_host.py. Each needs a process of its own: ``cupy_scenarios.py NAME [NUMBER ...]``."""

import concurrent.futures
import contextlib
import functools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cupy_rnnt
from cupy_rnnt._cuda import driver, kernels
from cupy_rnnt._cuda.device import CupyDevice
from support import ROOT, cupy_double
from support.cupy_double import on_device

KERNELS = ["prepare", "score", "sweep", "finish", "gradient"]
TOLERANCES = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2e-5, "float64": 1e-12}


@contextlib.contextmanager
def machine(capabilities=((9, 0), (8, 0))):
    double = cupy_double.install(capabilities)
    cupy = driver.cupy()
    assert cupy.__version__.startswith(os.environ["EXPECTED_CUPY"]), cupy.__file__
    yield cupy, double
    double.finish()
    assert not double.failures


@contextlib.contextmanager
def captured(stream):
    """The list gets the graph."""
    graphs = []
    with stream:
        stream.begin_capture()
        try:
            yield graphs
        finally:
            graphs.append(stream.end_capture())


def make_batch(dtype="float32", batch=3, frames=6, labels=3, classes=13):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((batch, frames, labels + 1, classes), np.float32)
    lengths = frames - np.arange(batch), np.maximum(labels - np.arange(batch, dtype=np.int16), 0)
    return [logits.astype(dtype), rng.integers(1, classes, (batch, labels), np.int32), *lengths]


def step(arrays, **options):
    return cupy_rnnt.rnnt_loss_and_grad(*arrays, **{"blank": 0, "reduction": "none"} | options)


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.view("uint8").get().view(array.dtype)


def assert_right(results, batch, **options):
    true_loss, true_grad = step([batch[0].astype(np.float64), *batch[1:]], **options)
    loss, grad = map(to_host, results)
    assert (grad.dtype, grad.shape) == (batch[0].dtype, batch[0].shape)
    np.testing.assert_allclose(loss, true_loss, rtol=1e-6)
    error = np.linalg.norm(grad.astype(np.float64) - true_grad) / np.linalg.norm(true_grad)
    assert error < TOLERANCES[grad.dtype.name]


def cupy_arrays():
    with machine() as (cupy, double):
        for dtype in ("float16", "float32", "float64"):
            batch = make_batch(dtype)
            logits, *transcripts = map(cupy.asarray, batch)
            double.mallocs.clear()
            results = step([logits, *transcripts])
            assert all(isinstance(result, cupy.ndarray) for result in results)
            assert double.mallocs.count(logits.nbytes) == 1
            assert_right(results, batch)
            assert_right(step([logits, *(array.tolist() for array in batch[1:])]), batch)
            assert_right(step([logits, *batch[1:]], grad_output=[1, 0, 3]), batch, grad_output=[1, 0, 3])
            double.mallocs.clear()
            results = step([logits, *transcripts], out=logits)
            assert results[1] is logits
            assert logits.nbytes not in double.mallocs
            assert_right(results, batch)

        batch = make_batch()
        arrays = list(map(cupy.asarray, batch))
        best, true = cupy_rnnt.rnnt_align(*arrays, blank=0), cupy_rnnt.rnnt_align(*batch, blank=0)
        np.testing.assert_array_equal(best.frames.get(), true.frames)
        long = make_batch(frames=300)  # Two stretches.
        long[0], gaps = long[0][:, :, 0].copy(), np.eye(3, 4, dtype=bool)
        best = cupy_rnnt.ctc_align(*map(cupy.asarray, long), blank=0, gaps=cupy.asarray(gaps), gap_penalty=3)
        true = cupy_rnnt.ctc_align(*long, blank=0, gaps=gaps, gap_penalty=3)
        for name, expected in vars(true).items():
            np.testing.assert_allclose(getattr(best, name).get(), expected, rtol=1e-5)
        joint = [batch[0][:, :, 0].copy(), batch[0][:, 1].copy(), np.eye(13, dtype="f4"), batch[0][0, 0, 0], *batch[1:]]
        search = {"blank": 0, "activation": "tanh", "piece_frames": 3}
        best = cupy_rnnt.joint_rnnt_align(*map(cupy.asarray, joint), **search)
        np.testing.assert_allclose(best.scores.get(), cupy_rnnt.joint_rnnt_align(*joint, **search).scores, rtol=1e-5)
        occupancy = cupy_rnnt.rnnt_occupancy(*arrays, blank=0).get()
        np.testing.assert_allclose(occupancy, cupy_rnnt.rnnt_occupancy(*batch, blank=0), atol=1e-5)
        single = make_batch(batch=1)  # CuPy would pass a NumPy array of one element by value.
        assert_right(step([cupy.asarray(single[0]), *single[1:]]), single)
        double.launches.clear()
        loss, grad = step([cupy.empty((0, *array.shape[1:]), array.dtype) for array in batch], reduction="mean")
        assert (loss.get(), grad.size) == (0, 0)
        assert [launch.name for launch in double.launches] == ["finish"]  # An empty grid would run one block.


def as_tensor(array):
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def dlpack_arrays():
    with machine() as (cupy, _):
        for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
            batch = make_batch(dtype)
            logits = batch[0].copy()
            foreign = [on_device(as_tensor(logits)), *map(on_device, batch[1:])]
            results = step(foreign)
            assert all(isinstance(result, cupy.ndarray) for result in results)
            assert_right(results, batch)
            loss, grad = step(foreign, out=foreign[0])
            assert grad.data.ptr == logits.ctypes.data
            assert_right((loss, logits), batch)


def streams():
    with machine() as (cupy, double):
        batch = make_batch()
        for stream in (cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null):
            foreign = list(map(on_device, batch))
            double.launches.clear()
            with stream:
                assert_right(step(foreign), batch)
            assert [(launch.name, launch.stream) for launch in double.launches] == [(k, stream.ptr) for k in KERNELS]
            # DLPack calls the default stream 1.
            assert all(set(array.streams) == {stream.ptr or 1} for array in foreign)


def lenders_are_waited_for():
    """A lender may reuse its memory, or read ``out``, as soon as the call returns."""
    with machine() as (cupy, double):
        batch = make_batch()
        own, order = list(map(cupy.asarray, batch)), []
        double.launches = double.synchronisations = order
        step(own, check=False)
        assert "streamSynchronize" not in order
        for lent in range(4):
            order.clear()
            step([on_device(batch[i]) if i == lent else array for i, array in enumerate(own)], check=False)
            assert (len(order), order[-1]) == (len(KERNELS) + 1, "streamSynchronize")
        order.clear()
        with captured(cupy.cuda.Stream()):
            step(map(on_device, batch), check=False)
            assert len(order) == len(KERNELS)
            with pytest.raises(RuntimeError, match="check=False"):
                step(own)


def replays_change_no_other_array():
    """Nor does any when its results have been dropped. The pool would give later arrays the graph's memory."""
    with machine() as (cupy, _):
        batch, stream, pool = make_batch(), cupy.cuda.Stream(non_blocking=True), cupy.get_default_memory_pool()
        with stream:
            logits, *transcripts = arrays = list(map(cupy.asarray, batch))
            frames, out = cupy.asarray(batch[0][:, :, 0].copy()), cupy.empty_like(logits)
            before = pool.used_bytes()
        with captured(stream) as graphs:
            results = step(arrays, check=False)
            step(arrays, check=False, out=out, grad_output=2.0)
            step([logits[:, :, :, :-1], *transcripts], check=False)
            cupy_rnnt.ctc_loss_and_grad(frames, *transcripts, blank=0, reduction="mean", check=False)
            cupy_rnnt.rnnt_occupancy(*arrays, blank=0, check=False)
        with stream:
            later = [cupy.asarray(np.full(512, 7, np.uint8)) for _ in range(200)]
            for scale in (2, -1):
                logits.set(scale * batch[0])
                step(arrays)  # A call between replays frees nothing either.
                graphs[0].launch()
                assert_right(results, [scale * batch[0], *batch[1:]])
                assert_right((results[0], out), [scale * batch[0], *batch[1:]], grad_output=2.0)
                assert all((array.get() == 7).all() for array in later)
            del results, later, graphs[0]
            step(arrays)
            assert pool.used_bytes() == before, "the memory outlives its graph"


def tensors_as_arrays():
    with machine() as (cupy, double):
        import torch

        from support import torch_double

        batch, cuda = make_batch(), torch_double.Cuda(cupy)
        with cuda.active():
            for used in (1, 0):  # GPU 0 is PyTorch's current one, and at first has never been used.
                with torch.cuda.device(used):
                    tensors = [torch_double.on_gpu(as_tensor(array), 1) for array in batch]
                results = step(tensors)
                assert torch.cuda.current_device() == 0
                assert {launch.device for launch in double.launches} == {1}
                with results[0].device:
                    assert_right(results, batch)

            cuda.stream = cupy.cuda.Stream(non_blocking=True)  # The logits are still to be written, on a side stream.
            for ours in (cupy.cuda.Stream.null, cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True)):
                logits = np.full_like(batch[0], np.nan)
                double.gpus.queue(cuda.stream.ptr, functools.partial(np.copyto, logits, batch[0]))
                with ours:
                    assert_right(step([torch_double.on_gpu(as_tensor(logits), 0), *batch[1:]]), batch)


def a_lender_that_numbers_gpus_in_its_own_way():
    with machine() as (_, double):
        with pytest.raises(ValueError, match=r"logits says that it is on GPU 0, but CUDA calls its GPU 1"):
            step([on_device(array, 1, label=0) for array in make_batch()])
        assert not double.launches


def an_upload_from_where_a_lent_array_was():
    with machine() as (cupy, double):
        source, target = np.arange(8, dtype=np.uint8), cupy.empty(8, "uint8")
        double.gpus.place(source.ctypes.data, source.nbytes, 0)  # The double never learns that a lender has freed it.
        CupyDevice(0).upload(target, source)
        source[:] = 0
        assert target.get().tolist() == list(range(8))


def too_little_memory():
    with machine() as (cupy, _):
        band = cupy.asarray(np.zeros((1, 50_000, 1, 2), np.float32))
        transcripts = np.ones((1, 50_000), int), [50_000], [50_000]
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="B = 1, T = 50000 and U = 50000"):
            step([band, *transcripts], band_starts=np.arange(50_000)[None], topology="modified")
        assert_right(step(map(cupy.asarray, make_batch())), make_batch())


def bad_buffers_for_the_gradient():
    with machine():
        logits, *transcripts = make_batch()
        memory = np.concatenate([logits.ravel(), logits.ravel()])
        first, second, across = (memory[i : i + logits.size].reshape(logits.shape) for i in (0, logits.size, 5))
        with pytest.raises(ValueError, match="out overlaps logits"):
            step([on_device(first), *transcripts], out=on_device(across))
        loss, _ = step([on_device(first), *transcripts], out=on_device(second))
        assert_right((loss, second), [logits, *transcripts])
        second.flags.writeable, before = False, second.copy()
        with pytest.raises(ValueError, match="out is read-only"):
            step([on_device(first), *transcripts], out=on_device(second), grad_output=2.0)
        assert (second == before).all()


def a_lender_that_refuses_streams():
    class LikeTensorFlow:
        def __init__(self, array):
            self.lent = on_device(array)
            self.__dlpack_device__ = self.lent.__dlpack_device__

        def __dlpack__(self, *, stream=None, **options):
            if stream is not None:
                raise RuntimeError("tf.Tensor does not support DLPack export with a non-None stream")
            return self.lent.__dlpack__(**options)

    with machine():
        assert_right(step(map(LikeTensorFlow, make_batch())), make_batch())


def values_out_of_range():
    with machine() as (cupy, _):
        batch = make_batch()
        wrong = batch[1].copy()
        wrong[1, 0] = 13
        with pytest.raises(ValueError, match=r"targets\[1, 0\] is 13"):
            step(map(cupy.asarray, [batch[0], wrong, *batch[2:]]))
        assert_right(step(map(cupy.asarray, batch)), batch)
        model = batch[0][:, :, 0], batch[0][:, 0], np.eye(13, dtype=np.float32), batch[0][0, 0, 0]
        with pytest.raises(ValueError, match=r"targets\[1, 0\] is 13"):
            cupy_rnnt.joint_rnnt_loss(*map(cupy.asarray, [*model, wrong, *batch[2:]]), blank=0, activation="tanh")


def only_the_check_synchronises():
    with machine() as (cupy, double):
        logits, *transcripts = map(cupy.asarray, make_batch())
        band, frames = cupy.asarray(make_batch()[0][:, :, :2].copy()), cupy.asarray(make_batch()[0][:, :, 0].copy())
        starts, upstream = cupy.asarray(np.tile(np.arange(6) // 2, (3, 1))), cupy.asarray(np.float32([1, 2, 3]))
        for check in (False, True):
            double.synchronisations.clear()
            step([logits, *transcripts], check=check, reduction="token_mean")
            step([band, *transcripts], check=check, band_starts=starts, grad_output=upstream)
            cupy_rnnt.ctc_loss_and_grad(frames, *transcripts, blank=0, reduction="mean", check=check)
            assert bool(double.synchronisations) == check


def two_devices():
    with machine() as (cupy, double):
        batch = make_batch()
        arrays = []
        for gpu in (0, 1):
            with cupy.cuda.Device(gpu):
                arrays.append(list(map(cupy.asarray, batch)))
        foreign = [on_device(array, 1) for array in batch]
        for gpu, given in ((1, arrays[1]), (0, arrays[0]), (1, foreign), (1, [arrays[1][0], *batch[1:]])):
            double.launches.clear()
            results = step(given)
            assert cupy.cuda.Device().id == 0
            assert {launch.device for launch in double.launches} == {result.device.id for result in results} == {gpu}
            with cupy.cuda.Device(gpu):
                assert_right(results, batch)
        for stranger in (arrays[1][1], foreign[1]):
            with pytest.raises(ValueError, match="targets is on GPU 1, but the logits are on GPU 0"):
                step([arrays[0][0], stranger, *arrays[0][2:]])
        with pytest.raises(ValueError, match="targets is on GPU 1, but the logits are on the CPU"):
            step([batch[0], *arrays[1][1:]])


def compiles(kernels_per_architecture):
    with machine(((9, 0), (8, 0), (9, 0))) as (_, double):
        batch = make_batch()
        for gpu in range(3):
            loss, grad = step([on_device(array, gpu) for array in batch])
            with loss.device:
                assert_right((loss, grad), batch)
        expected = ["sm_90"] * kernels_per_architecture + ["sm_80"] * kernels_per_architecture
        assert [compiled.architecture for compiled in double.compiles] == expected
        assert len(set(double.loads)) == len(double.loads) == 3 * len(KERNELS)

        for sizes in ((1, 1, 0, 2), (2, 70, 40, 5), (4, 4, 9, 1025)):
            batch = make_batch("float32", *sizes)
            options = {"fastemit_lambda": 0.1, "delay_penalty": 0.01, "clamp": 0.5, "zero_infinity": True}
            assert_right(step([on_device(batch[0]), *batch[1:]], **options), batch, **options)
        assert (len(double.compiles), len(double.loads)) == (len(expected), 3 * len(KERNELS))


def tensors():
    """The whole path of a CUDA tensor, but for ``torch.cuda`` itself and for where the memory really is."""
    with machine() as (cupy, double):
        import torch

        from cupy_rnnt.torch import _devices, _private, rnnt_loss

        backend, stream = _devices._on_gpu(torch.device("cuda:1")), SimpleNamespace()
        side_stream = double.gpus.new_stream(blocking=False, device=1)
        double.gpus.place(0, 2**47, device=1)
        double.gpus.launch_blocking = True  # PyTorch's own work, and its frees, do not queue behind the kernels.
        with (
            mock.patch.object(_devices, "backend_for", lambda _: backend),
            mock.patch.object(backend.device, "place", torch.device("cpu")),
            mock.patch.object(_private, "_raw_stream", lambda _: stream.cuda_stream),
            cupy.cuda.Stream(),
            concurrent.futures.ThreadPoolExecutor(1) as other_thread,
        ):
            for dtype in (ml_dtypes.bfloat16, np.float32):
                batch = make_batch(dtype)
                logits, targets, *lengths = map(as_tensor, batch)
                double.launches.clear()
                stream.cuda_stream = side_stream
                loss = rnnt_loss(logits.requires_grad_(), targets.T.contiguous().T, *lengths, blank=0, reduction="none")
                stream.cuda_stream = 0
                other_thread.submit(loss.sum().backward).result()
                assert_right((loss.detach().numpy(), logits.grad.view(torch.uint8).numpy().view(dtype)), batch)
                assert [launch.stream for launch in double.launches] == [side_stream] * (len(KERNELS) - 1) + [0]
                assert {launch.device for launch in double.launches} == {1}
        assert not double.mallocs
        assert double.synchronisations == ["eventSynchronize"] * 2  # The check's, and no copy.
        assert cupy.cuda.Device().id == 0


def assert_refused(*fragments):
    with pytest.raises(RuntimeError) as caught:
        step(map(on_device, make_batch()))
    assert all(fragment in str(caught.value) for fragment in fragments), str(caught.value)


def failed_launch():
    with machine() as (_, double):
        double.fail_next_launch(209, "CUDA_ERROR_NO_BINARY_FOR_GPU")
        assert_refused("prepare kernel", "CUDA_ERROR_NO_BINARY_FOR_GPU", "pip install -U")
        assert not double.launches
        assert_right(step(map(on_device, make_batch())), make_batch())


def failed_compile():
    with machine(((3, 5),)) as (_, double):
        assert_refused("prepare kernel", "--gpu-architecture", "compute capability 7.5", "pip install")
        assert not double.launches


def unwritable_cache():
    with contextlib.suppress(OSError):  # CuPy 14 fails as it is imported, and 13 at the first compile.
        cupy_double.install()
    for name in [name for name in sys.modules if name.startswith("cupy.") and "cupy" not in sys.modules]:
        del sys.modules[name]
    assert_refused(os.environ["CUPY_CACHE_DIR"], "set CUPY_CACHE_DIR")


def missing_cupy():
    sys.modules["cupy"] = None
    assert_refused("ModuleNotFoundError", 'pip install ".[cuda12]"')


def unusable_driver():
    """No double: this is how CuPy fails where it was built for a newer CUDA than the driver's."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(RuntimeError, match=r"(?s)InsufficientDriver.*Install an NVIDIA driver|NoDevice.*nvidia-smi"):
        step(map(on_device, make_batch()))


def self_check():
    from cupy_rnnt.__main__ import main

    sys.modules["torch"], sys.argv[1:] = None, []
    with machine(((8, 0), (8, 0))) as (_, double):
        double.fail_next_launch()
        assert main() == 1
        launched = {launch.name for launch in double.launches if launch.device == 1}
        assert set(kernels.KERNELS) - launched == {"split_upstream", "weigh_rows"}  # Those serve half matmuls.


def cupy_arrays_cannot_capture_the_additive_joiner():
    """The double has no handle for cuBLAS, so a matmul goes only as far as its first call, which names the stream."""
    import torch  # noqa: F401  It loads the cuBLAS that CuPy 13 would not find.

    with machine() as (cupy, _):
        from cupy_backends.cuda.libs import cublas

        logits, *transcripts = make_batch()
        arrays = [cupy.asarray(array.copy()) for array in (logits[:, :, 0], logits[:, 0], *transcripts)]
        stream = cupy.cuda.Stream()
        with (
            captured(stream),
            mock.patch.object(CupyDevice, "batched_matmul", lambda *_: cublas.setStream(0, stream.ptr)),
            pytest.raises(NotImplementedError, match=r"cuBLAS.*capture"),
        ):
            cupy_rnnt.additive_rnnt_loss(*arrays, blank=0, check=False)
    assert "The exception is the additive joiner on CuPy arrays" in (ROOT / "docs" / "behaviour.md").read_text()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
