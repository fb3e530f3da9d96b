// The output layer, as layer.cu leaves it.

// The greatest `value` in a block of BLOCK threads, where NaN counts as infinite. Every thread must call it.
DEVICE real block_maximum(real value) {
    __shared__ real per_warp[BLOCK / 32];
    if (value != value) value = infinity();
    for (int gap = 16; gap > 0; gap /= 2) value = larger(value, __shfl_xor_sync(WHOLE_WARP, value, gap));
    __syncthreads();  // An earlier call may still be reading the warps' values.
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 0; warp < BLOCK / 32; ++warp) value = larger(value, per_warp[warp]);
    return value;
}

// The largest squared norm of a class's weights, with any positive bias if asked, and at least 1.
// Every thread must call it.
DEVICE real largest_squared_norm(const Layer& layer, bool with_bias) {
    real top = 1;
    for (int v = threadIdx.x; v < layer.classes; v += BLOCK) {
        const real bias = with_bias ? widen(layer.bias[v]) : 0;
        const real norm = layer.squared_norms[v] + (bias < 0 ? 0 : bias * bias);
        top = norm == norm ? larger(top, norm) : real(infinity());
    }
    return block_maximum(top);
}
