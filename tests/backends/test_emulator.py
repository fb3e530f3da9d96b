"""The emulator vouches for the kernels, so it has to show that it notices each kind of mistake."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import emulator
from support.emulator import KernelFault, guarded

pytestmark = pytest.mark.skipif(not emulator.is_supported(), reason="needs g++ and Linux on x86-64")


def make_kernel(parameters, body, *, before="", optimize=True):
    source = f'{before}\nextern "C" __global__ void __launch_bounds__(256) test({parameters}) {{\n{body}\n}}'
    return emulator.Kernel(source, "test", optimize=optimize)


def pointer(array):
    return np.uint64(array.ctypes.data)


def filled(values, **placement):
    array = guarded(values.shape, values.dtype, **placement)
    array[...] = values
    return array


def blamed_line(kernel, fault):
    return kernel.source.splitlines()[fault.value.line - 1]


def copy_kernel(optimize=True):
    return make_kernel(
        "const float* x, float* y, long long from, long long to",
        "y[threadIdx.x + to] = x[threadIdx.x + from];",
        optimize=optimize,
    )


def copy(x, y, *, read_at=0, write_at=0, optimize=True):
    copy_kernel(optimize).launch((1,), (32,), (pointer(x), pointer(y), np.int64(read_at), np.int64(write_at)))


def test_a_kernel_flushes_denormals_and_the_host_does_not():
    x, y = filled(np.float32([1e-30] * 32)), guarded(32, np.float32)
    kernel = make_kernel("const float* x, float* y", "y[threadIdx.x] = x[threadIdx.x] * 1e-10f;")
    kernel.launch((1,), (32,), (pointer(x), pointer(y)))
    assert not y.any()
    assert (x * np.float32(1e-10)).all()


@pytest.mark.parametrize("optimize", [True, False])
def test_block_reduction_matches_numpy(optimize):
    kernel = make_kernel(
        "const float* __restrict__ x, double* out, int columns",
        """double sum = 0;
        for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += expf(x[blockIdx.x * columns + i]);
        sum = block_sum<4>(sum);
        if (threadIdx.x == 0) out[blockIdx.x] = log(sum);""",
        before="""template <int WARPS> __device__ __forceinline__ double block_sum(double value) {
          __shared__ double partial[WARPS];
          #pragma unroll
          for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
          if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
          __syncthreads();
          return partial[0] + partial[1] + partial[2] + partial[3];
        }""",
        optimize=optimize,
    )
    x = filled(np.random.default_rng(0).standard_normal((12, 301), np.float32))
    out = guarded(12, np.float64)
    kernel.launch((12,), (128,), (pointer(x), pointer(out), np.int32(301)))
    np.testing.assert_allclose(out, np.log(np.exp(x.astype(np.float64)).sum(axis=1)), rtol=1e-6)


def test_shuffles_and_votes():
    kernel = make_kernel(
        "unsigned (*out)[64]",
        """const unsigned t = threadIdx.x;
        out[0][t] = __shfl_sync(~0u, t, 3, 8);
        out[1][t] = __shfl_up_sync(~0u, t, 2, 16);
        out[2][t] = __shfl_down_sync(~0u, t, 5);
        out[3][t] = __shfl_xor_sync(t & 16 ? 0xffff0000u : 0xffffu, t, 1);
        out[4][t] = __ballot_sync(~0u, t % 2);
        out[5][t] = __any_sync(~0u, t == 40);
        out[6][t] = __syncthreads_or(t == 40);
        out[7][t] = __syncthreads_or(false);""",
    )
    out = guarded((8, 64), np.uint32)
    kernel.launch((1,), (64,), (pointer(out),))
    t = np.arange(64)
    up, down = np.where(t % 16 < 2, t, t - 2), np.where(t % 32 < 27, t + 5, t)
    expected = np.broadcast_arrays(t // 8 * 8 + 3, up, down, t ^ 1, 0xAAAAAAAA, t >= 32, 1, 0)
    np.testing.assert_array_equal(out, expected)


def test_math_and_a_struct_passed_by_value():
    kernel = make_kernel(
        "Inputs in, double* out",
        """const float x = in.half;
        const double y = in.wide;
        static_assert(sizeof(exp(x)) == 4 && sizeof(fmax(y, y)) == 8);
        out[0] = expf(x) + exp2f(x) + logf(x) + log2f(x) + log1pf(x) + tanhf(x);
        out[1] = exp(y) + exp2(y) + log(y) + log2(y) + log1p(y) + tanh(y);
        out[2] = fmaf(fmaxf(x, __uint_as_float(~0u)), fminf(x, 2), fabsf(-x)) + fma(y, fmin(y, 2.), fabs(-y));
        out[3] = __popc(in.count) + __ffs(in.count) + __umulhi(in.count, 1u << 31) + min(in.count, 5);
        out[4] = static_cast<_Float16>(y / 7);""",
        before="struct Inputs { double wide; int count; _Float16 half; };",
    )
    inputs = np.array([(3.0, 12, 1.5)], np.dtype("f8, i4, f2", align=True))
    out = guarded(5, np.float64)
    kernel.launch((1,), (1,), (inputs, pointer(out)))
    functions = (np.exp, np.exp2, np.log, np.log2, np.log1p, np.tanh)
    sums = [sum(function(value) for function in functions) for value in (1.5, 3.0)]
    np.testing.assert_allclose(out, [*sums, 12.75, 16, np.float16(3 / 7)], rtol=1e-6)


def test_every_thread_runs_once_in_an_order_set_by_the_seed():
    kernel = make_kernel(
        "int* clock, int* times",
        """const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        times[block * 30 + thread] = (*clock)++;""",
    )

    def times(seed):
        clock, out = np.zeros(1, np.int32), guarded((24, 30), np.int32)
        kernel.launch((4, 3, 2), (5, 3, 2), (pointer(clock), pointer(out)), seed=seed)
        np.testing.assert_array_equal(np.sort(out, axis=None), np.arange(out.size))
        return out

    np.testing.assert_array_equal(times(0), times(0))
    assert (times(0)[:, 0].argsort() != times(1)[:, 0].argsort()).any()
    assert (times(0)[0].argsort() != times(1)[0].argsort()).any()


@pytest.mark.parametrize("barrier", [True, False])
def test_missing_barrier_gives_wrong_values(barrier):
    kernel = make_kernel(
        "int* out, bool barrier",
        """__shared__ int values[64];
        values[threadIdx.x] = threadIdx.x;
        if (barrier) __syncthreads();
        out[threadIdx.x] = values[63 - threadIdx.x];""",
    )
    for seed in range(5):
        out = guarded(64, np.int32)
        kernel.launch((1,), (64,), (pointer(out), np.bool_(barrier)), seed=seed)
        assert np.array_equal(out, np.arange(64)[::-1]) == barrier


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("access", ["read_at", "write_at"])
@pytest.mark.parametrize(("side", "shift", "culprit"), [("end", 1, 31), ("start", -1, 0)])
def test_stray_access_faults(side, shift, culprit, access, optimize):
    x, y = filled(np.arange(32, dtype=np.float32), side=side), guarded(32, np.float32, side=side)
    with pytest.raises(KernelFault, match="invalid memory access") as fault:
        copy(x, y, optimize=optimize, **{access: shift})
    assert (fault.value.block, fault.value.thread) == ((0, 0, 0), (culprit, 0, 0))
    assert "y[threadIdx.x + to]" in blamed_line(copy_kernel(), fault)
    copy(x, y, optimize=optimize)
    np.testing.assert_array_equal(y, x)


def test_faults_on_other_threads():
    def fault_then_copy(value):
        x, y = filled(np.full(32, value, np.float32)), guarded(32, np.float32)
        with pytest.raises(KernelFault):
            copy(x, y, read_at=1)
        copy(x, y)
        return y[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fault_then_copy, range(8))) == list(range(8))


def test_divergent_barriers_fault():
    kernel = make_kernel(
        "int staying, int first_branch",
        """if (threadIdx.x >= staying) return;
        if (threadIdx.x < first_branch) __syncthreads();
        else __syncthreads();""",
    )
    for staying, first_branch in [(64, 64), (64, 0), (0, 0)]:
        kernel.launch((2,), (64,), (np.int32(staying), np.int32(first_branch)))
    for staying, first_branch in [(63, 64), (64, 32)]:
        with pytest.raises(KernelFault, match="barrier") as fault:
            kernel.launch((2,), (64,), (np.int32(staying), np.int32(first_branch)))
        assert "__syncthreads" in blamed_line(kernel, fault)


def test_lane_missing_from_a_shuffle_faults():
    kernel = make_kernel("int staying, unsigned mask", "if (threadIdx.x < staying) __shfl_xor_sync(mask, 1.0f, 1);")
    kernel.launch((1,), (64,), (np.int32(32), np.uint32(0xFFFFFFFF)))
    kernel.launch((1,), (64,), (np.int32(16), np.uint32(0xFFFF)))
    with pytest.raises(KernelFault, match="part of its mask never reaches"):
        kernel.launch((1,), (64,), (np.int32(63), np.uint32(0xFFFFFFFF)))
    with pytest.raises(KernelFault, match="not in its mask"):
        kernel.launch((1,), (64,), (np.int32(17), np.uint32(0xFFFF)))


@pytest.mark.parametrize("optimize", [True, False])
def test_misaligned_struct_copy_faults(optimize):
    kernel = make_kernel(
        "const float* x, float* y",
        """const Vector loaded = *reinterpret_cast<const Vector*>(x);
        *reinterpret_cast<Vector*>(y) = loaded;""",
        before="struct alignas(16) Vector { float values[4]; };",
        optimize=optimize,
    )
    aligned, shifted = guarded(4, np.float32), guarded(4, np.float32, offset=8)
    kernel.launch((1,), (1,), (pointer(aligned), pointer(aligned)))
    for x, y in [(shifted, aligned), (aligned, shifted)]:
        with pytest.raises(KernelFault, match="misaligned"):
            kernel.launch((1,), (1,), (pointer(x), pointer(y)))


def test_bad_arithmetic_and_indices_fault():
    kernel = make_kernel(
        "int* out, int factor, int divisor, int index",
        "__shared__ int table[4];\n*out = factor * factor / divisor + table[index] % 2;",
    )
    out = guarded(1, np.int32)
    for values, reason in [((2**16, 1, 0), "overflow"), ((1, 0, 0), "by zero"), ((1, 1, 4), "out of bounds")]:
        with pytest.raises(KernelFault, match=reason):
            kernel.launch((1,), (1,), (pointer(out), *np.int32(values)))


def test_shared_memory_is_poisoned_for_every_block():
    kernel = make_kernel(
        "float (*out)[3]",
        """__shared__ struct { float value; } written_late;
        static __shared__ __align__(16) float never_written[4];
        DYNAMIC_SHARED(float, dynamic);
        out[blockIdx.x][0] = written_late.value;
        out[blockIdx.x][1] = never_written[1];
        out[blockIdx.x][2] = dynamic[0];
        written_late.value = dynamic[0] = 1;""",
    )
    out = np.zeros((4, 3), np.float32)
    kernel.launch((4,), (1,), (pointer(out),), shared_mem=4)
    assert np.isnan(out).all()
    with pytest.raises(KernelFault, match="static and dynamic"):
        kernel.launch((4,), (1,), (pointer(out),), shared_mem=48 * 1024)


@pytest.mark.parametrize(("count", "reason"), [(32, "invalid memory access"), (33, "past the end")])
def test_dynamic_shared_overrun_faults(count, reason):
    kernel = make_kernel("", "DYNAMIC_SHARED(float, values);\nvalues[threadIdx.x] = 0;")
    kernel.launch((1,), (count,), (), shared_mem=4 * count)
    with pytest.raises(KernelFault, match=reason):
        kernel.launch((1,), (count + 1,), (), shared_mem=4 * count)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ((), "takes 4 arguments, not 3"),
        ((np.int32(0),), "argument 3 of test takes 8 bytes, not 4"),
        ((0,), "NumPy scalar"),
        ((np.zeros(2, np.int32),), "size 1"),
    ],
)
def test_wrong_arguments_are_refused(last, reason):
    with pytest.raises(KernelFault, match=reason):
        copy_kernel().launch((1,), (1,), (np.uint64(0), np.uint64(0), np.int64(0), *last))


@pytest.mark.parametrize(
    ("grid", "block", "shared_mem"),
    [
        ((0,), (32,), 0),
        ((2**32 + 1,), (32,), 0),
        ((1, 65536), (32,), 0),
        (1, (32,), 0),
        ((1,), (1025,), 0),
        ((1,), (64, 32), 0),
        ((1,), (32,), 48 * 1024 + 1),
    ],
)
def test_illegal_launch_is_refused(grid, block, shared_mem):
    with pytest.raises(KernelFault, match="illegal launch"):
        copy_kernel().launch(grid, block, (np.uint64(0),) * 4, shared_mem)


def test_build_error_names_the_line():
    with pytest.raises(emulator.BuildError, match=r"kernel\.cu:3:.*undeclared"):
        make_kernel("", "undeclared();")


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("offset", [None, 4, 15])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), mmap.PAGESIZE // 4])
def test_guarded_arrays_are_placed_and_poisoned(shape, offset, side):
    array = guarded(shape, np.float32, side=side, offset=offset)
    assert array.shape == np.empty(shape).shape
    assert array.ctypes.data % 16 == (offset or 0)
    gap = array.ctypes.data if side == "start" else -(array.ctypes.data + array.nbytes)
    assert gap % mmap.PAGESIZE < 16
    assert array.tobytes() == b"\xff" * array.nbytes
    array[...] = 0


def test_sparse_arrays_reach_past_32_bit_offsets():
    x, y = emulator.sparse(2**32 + 32, np.float32), guarded(32, np.float32)
    x[-1] = 7
    copy(x, y, read_at=2**32)
    np.testing.assert_array_equal(y, [0] * 31 + [7])


def test_forbidden_rows_fault_until_released():
    row = mmap.PAGESIZE // 4
    x, y = guarded((3, row), np.float32), guarded(32, np.float32)
    with emulator.forbid(x[1]) as size:
        assert size == mmap.PAGESIZE
        copy(x, y, read_at=row - 32)
        copy(x, y, read_at=2 * row)
        with pytest.raises(KernelFault, match="invalid memory access"):
            copy(x, y, read_at=row)
    copy(x, y, read_at=row)
    with pytest.raises(ValueError, match="guarded"), emulator.forbid(np.zeros(4 * row)):
        pass
