// Gathers, adds, activates and drops out: hidden[i] for cells[i]. JOIN_LANES threads take a cell.
// In backward it also notes each cell's place, for unjoin.cu.
// Launch with ceil(JOIN_LANES * count / BLOCK) blocks of BLOCK threads.

constexpr int SPAN = 4 * BLOCK;  // Units whose dropout multipliers the block makes at once.

struct alignas(VECTOR % 4 ? 8 : 16) Multipliers { unsigned of[VECTOR]; };

struct Rows {
    const Stored *encoder, *predictor;
    Stored* hidden;
    unsigned key;
};

DEVICE real dropped(const HiddenLayer& joiner, real value, unsigned product, int h) {
    return value * (product >= cutoff_of(joiner, h) ? real(joiner.keep_scale) : 0);
}

// The `size` units from `base` on.
template <bool drops>
DEVICE void join_span(const HiddenLayer& joiner, const Rows& rows, int base, int size, const Multipliers* multipliers) {
    const Stored *__restrict__ encoder = rows.encoder + base, *__restrict__ predictor = rows.predictor + base;
    Stored* __restrict__ hidden = rows.hidden + base;
    const bool aligned = !(to_boundary(encoder) | to_boundary(predictor) | to_boundary(hidden));
    const int vectors = aligned ? size / VECTOR : 0;
#pragma unroll 2
    for (int v = threadIdx.x % JOIN_LANES; v < vectors; v += JOIN_LANES) {
        const Vector left = reinterpret_cast<const Vector*>(encoder)[v];
        const Vector right = reinterpret_cast<const Vector*>(predictor)[v];
        const Multipliers own = drops ? multipliers[v] : Multipliers{};
        real values[VECTOR];
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            values[j] = activate(left.get(j) + right.get(j));
            if (drops) values[j] = dropped(joiner, values[j], rows.key * own.of[j], j);
        }
        Vector result;
        result.set(values);
        reinterpret_cast<Vector*>(hidden)[v] = result;
    }
    for (int h = vectors * VECTOR + threadIdx.x % JOIN_LANES; h < size; h += JOIN_LANES) {
        const real value = activate(widen(encoder[h]) + widen(predictor[h]));
        narrow(drops ? dropped(joiner, value, rows.key * multipliers[h / VECTOR].of[h % VECTOR], h) : value, hidden[h]);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) join(HiddenLayer joiner, Stored* hidden) {
    __shared__ Multipliers multipliers[SPAN / VECTOR];
    const long long i = ((long long)blockIdx.x * BLOCK + threadIdx.x) / JOIN_LANES;
    bool works = i < joiner.count;
    Rows rows = {};
    if (works) {
        const long long cell = joiner.cells[i], frame = cell / joiner.width;
        const int u = int(cell - frame * joiner.width), b = int(frame / joiner.max_frames);
        rows.encoder = joiner.encoder + frame * joiner.size;
        rows.predictor = joiner.predictor + ((long long)b * joiner.width + u) * joiner.size;
        rows.hidden = hidden + i * joiner.size;
        if (drops(joiner)) rows.key = dropout_key(joiner, b, int(frame - (long long)b * joiner.max_frames), u);
        if (joiner.places && threadIdx.x % JOIN_LANES == 0) joiner.places[cell] = int(i);
        works = !has_no_upstream(joiner, b);
        for (int h = threadIdx.x % JOIN_LANES; !works && h < joiner.size; h += JOIN_LANES) rows.hidden[h] = Stored{};
    }
    if (!drops(joiner)) {
        if (works) join_span<false>(joiner, rows, 0, joiner.size, nullptr);
        return;
    }
    for (int base = 0; base < joiner.size; base += SPAN) {
        const int size = min(SPAN, joiner.size - base);
        __syncthreads();  // The last span's multipliers may still be in use.
        for (int h = threadIdx.x; h < size; h += BLOCK)
            multipliers[h / VECTOR].of[h % VECTOR] = multiplier_of(joiner, base + h);
        __syncthreads();
        if (works) join_span<true>(joiner, rows, base, size, multipliers);
    }
}
