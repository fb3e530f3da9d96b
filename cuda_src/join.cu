// Gathers, adds, activates and drops out: hidden[i] for cells[i]. JOIN_LANES threads take a cell.
// In backward it also notes each cell's place, for unjoin.cu.
// Launch with ceil(JOIN_LANES * count / BLOCK) blocks of BLOCK threads.

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) join(Joiner joiner, Stored* __restrict__ hidden) {
    const long long i = ((long long)blockIdx.x * BLOCK + threadIdx.x) / JOIN_LANES;
    if (i >= joiner.count) return;
    const long long cell = joiner.cells[i], frame = cell / joiner.width;
    const int u = int(cell - frame * joiner.width), b = int(frame / joiner.max_frames);
    const Stored* encoder = joiner.encoder + frame * joiner.size;
    const Stored* predictor = joiner.predictor + ((long long)b * joiner.width + u) * joiner.size;
    hidden += i * joiner.size;
    if (joiner.places && threadIdx.x % JOIN_LANES == 0) joiner.places[cell] = int(i);
    if (has_no_upstream(joiner, b)) {
        for (int h = threadIdx.x % JOIN_LANES; h < joiner.size; h += JOIN_LANES) hidden[h] = Stored{};
        return;
    }
    const unsigned key = drops(joiner) ? dropout_key(joiner, b, int(frame - (long long)b * joiner.max_frames), u) : 0;

    const bool aligned = !(to_boundary(encoder) | to_boundary(predictor) | to_boundary(hidden));
    const int vectors = aligned ? joiner.size / VECTOR : 0;
#pragma unroll 2
    for (int v = threadIdx.x % JOIN_LANES; v < vectors; v += JOIN_LANES) {
        const Vector left = reinterpret_cast<const Vector*>(encoder)[v];
        const Vector right = reinterpret_cast<const Vector*>(predictor)[v];
        real values[VECTOR];
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) values[j] = activate(left.get(j) + right.get(j));
        if (drops(joiner)) {
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) values[j] *= dropout_factor(joiner, key, v * VECTOR + j);
        }
        Vector result;
        result.set(values);
        reinterpret_cast<Vector*>(hidden)[v] = result;
    }
    for (int h = vectors * VECTOR + threadIdx.x % JOIN_LANES; h < joiner.size; h += JOIN_LANES) {
        const real value = activate(widen(encoder[h]) + widen(predictor[h]));
        narrow(drops(joiner) ? value * dropout_factor(joiner, key, h) : value, hidden[h]);
    }
}
