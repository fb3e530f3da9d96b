// Copies the caller's output layer, of any float types, into the type of the matmuls, and measures each class.
// The classes from `classes` on are padding, with a logit of -inf. `bias` may be null.
// Launch with a warp for each class of `out`, in blocks of BLOCK.

DEVICE real float_at(const void* array, int type, long long index) {
    if (type == FLOAT32) return ((const float*)array)[index];
    if (type == BFLOAT16) return widen(((const bfloat16*)array)[index]);
    if (type == FLOAT16) return widen(((const float16*)array)[index]);
    return real(((const double*)array)[index]);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
layer(Layer out, const void* weight, int weight_type, const void* bias, int bias_type, int classes) {
    const long long row = ((long long)blockIdx.x * BLOCK + threadIdx.x) / 32;
    if (row >= out.classes) return;  // A warp leaves whole.
    real squares = 0;
    Stored stored;
#pragma unroll 4
    for (int h = threadIdx.x % 32; h < out.size; h += 32) {
        narrow(row < classes ? float_at(weight, weight_type, row * out.size + h) : 0, stored);
        out.weight[row * out.size + h] = stored;
        squares += widen(stored) * widen(stored);
    }
    for (int gap = 16; gap > 0; gap /= 2) squares += __shfl_xor_sync(WHOLE_WARP, squares, gap);
    if (threadIdx.x % 32) return;
    narrow(row >= classes ? real(-infinity()) : bias ? float_at(bias, bias_type, row) : 0, stored);
    out.bias[row] = stored;
    out.squared_norms[row] = squares;
}
