// Multiplies each row of a chunk's hidden layer, and its input to the bias, by its utterance's share of the upstream
// gradient: see split_upstream.cu. Launch as join.cu.

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)
weigh_rows(Batch batch, const long long* chosen, long long count, const real* shares, Stored* hidden, int size,
           Stored* bias_inputs) {
    const long long i = ((long long)blockIdx.x * BLOCK + threadIdx.x) / JOIN_LANES;
    if (i >= count) return;
    const int lane = threadIdx.x % JOIN_LANES;
    const real share = shares[locate(batch, chosen[i]).b];
    if (share == 1) return;
    for (int j = lane; j < SUMMING_ROWS; j += JOIN_LANES) narrow(share, bias_inputs[i * SUMMING_ROWS + j]);

    hidden += i * size;
    const int vectors = to_boundary(hidden) ? 0 : size / VECTOR;
    for (int v = lane; v < vectors; v += JOIN_LANES) {
        Vector vector = reinterpret_cast<Vector*>(hidden)[v];
        real values[VECTOR];
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) values[j] = vector.get(j) * share;
        vector.set(values);
        reinterpret_cast<Vector*>(hidden)[v] = vector;
    }
    for (int h = vectors * VECTOR + lane; h < size; h += JOIN_LANES) narrow(widen(hidden[h]) * share, hidden[h]);
}
