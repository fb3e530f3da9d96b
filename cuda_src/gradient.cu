// Stage 3: one pass turns rows of logits and their records into the gradient. `out` may be `logits`.
//
// A block takes `tile` rows as one flat run of 16-byte vectors, so that any number of classes coalesces.
// It writes the softmax term everywhere, and then overwrites the few columns that arcs use.
// Launch with ceil(count / tile) blocks of BLOCK threads.

constexpr int IN_FLIGHT = 4;  // Vectors that a thread requests before it uses the first.

// A row with no gain is not read. A row with no scale is all zeros.
struct alignas(16) Recipe {
    real peak, gain, scale, unused;

    DEVICE real at(real x, real clamp) const { return scale * smaller(gain * exponential(x - peak), clamp); }
    DEVICE real unread() const { return scale == 0 ? 0 : scale * 0; }
};

DEVICE Recipe recipe_of(const Scaling& scaling, const real* record) {
    const RecordHead head = *reinterpret_cast<const RecordHead*>(record);
    if (head.occupancy <= real(scaling.threshold)) return {};
    real scale = scaling.factor ? *scaling.factor : 1;
    if (scaling.upstream) scale *= scaling.upstream[int(head.utterance) * scaling.upstream_stride];
    if (scale == 0) return {};
    if (head.occupancy != head.occupancy) return {0, 0, head.occupancy, 0};
    return {head.peak, head.occupancy * head.inverse_sum, scale, 0};
}

// A position in the tile.
struct Place {
    int row, column;

    DEVICE static Place of(int index, int classes) { return {index / classes, index % classes}; }
    DEVICE void advance(Place step, int classes) {
        row += step.row, column += step.column;
        if (column >= classes) column -= classes, ++row;
    }
};

DEVICE Vector load(const Stored* x, bool aligned) {
    if (aligned) return *reinterpret_cast<const Vector*>(x);
    real values[VECTOR];
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values[j] = widen(x[j]);
    Vector vector;
    vector.set(values);
    return vector;
}

// Writes whole vectors from element `head` on. None spans more than two rows.
template <bool aligned>
DEVICE void write_vectors(const Stored* x, Stored* out, int head, int vectors, int classes,
                          const Recipe* recipes, real clamp) {
    const Place step = Place::of(BLOCK * VECTOR, classes);
    Place next = Place::of(head + threadIdx.x * VECTOR, classes);
    for (int i = threadIdx.x; i < vectors; i += IN_FLIGHT * BLOCK) {
        Vector loaded[IN_FLIGHT];
        Place place = next;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (i + k * BLOCK < vectors) {
                const int last_row = next.row + (next.column + VECTOR > classes);
                if (recipes[next.row].gain != 0 || recipes[last_row].gain != 0)
                    loaded[k] = load(x + head + (i + k * BLOCK) * VECTOR, aligned);
            }
            next.advance(step, classes);
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (i + k * BLOCK >= vectors) break;
            const int split = classes - place.column;  // The elements from here on belong to the next row.
            const Recipe own = recipes[place.row];
            real values[VECTOR];
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) values[j] = own.unread();
            if (own.gain != 0) {
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) values[j] = own.at(loaded[k].get(j), clamp);
            }
            if (split < VECTOR) {
                const Recipe other = recipes[place.row + 1];
                if (other.gain != 0) {
#pragma unroll
                    for (int j = 1; j < VECTOR; ++j)
                        if (j >= split) values[j] = other.at(loaded[k].get(j), clamp);
                } else {
#pragma unroll
                    for (int j = 1; j < VECTOR; ++j)
                        if (j >= split) values[j] = other.unread();
                }
            }
            Vector result;
            result.set(values);
            reinterpret_cast<Vector*>(out + head)[i + k * BLOCK] = result;
            place.advance(step, classes);
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)
gradient(Scaling scaling, const Stored* logits, Stored* out, long long count, int classes, int tile) {
    __shared__ Recipe recipes[BLOCK];
    const long long first = (long long)blockIdx.x * tile;
    const int rows = int(min((long long)tile, count - first)), elements = rows * classes;
    logits += first * classes, out += first * classes;
    const auto record_at = [&](int r) { return scaling.records + (first + r) * (PAIRS + 2LL * scaling.pairs); };

    Recipe own = {};
    if (threadIdx.x < rows) recipes[threadIdx.x] = own = recipe_of(scaling, record_at(threadIdx.x));
    const bool anything = __syncthreads_or(own.scale != 0);

    // The peel follows the output's address. Rows shorter than a vector are all peel.
    const real clamp = real(scaling.clamp);
    const int head = classes < VECTOR ? elements : to_boundary(out), vectors = (elements - head) / VECTOR;
    if (!anything) {
        for (int i = threadIdx.x; i < vectors; i += BLOCK) reinterpret_cast<Vector*>(out + head)[i] = Vector{};
    } else if (to_boundary(logits) == to_boundary(out)) {
        write_vectors<true>(logits, out, head, vectors, classes, recipes, clamp);
    } else {
        write_vectors<false>(logits, out, head, vectors, classes, recipes, clamp);
    }
    for (int i = threadIdx.x; i < elements - vectors * VECTOR; i += BLOCK) {
        const int index = i < head ? i : i + vectors * VECTOR;
        const Recipe recipe = recipes[index / classes];
        narrow(recipe.gain != 0 ? recipe.at(widen(logits[index]), clamp) : recipe.unread(), out[index]);
    }
    if (!anything) return;
    __syncthreads();  // The pairs overwrite elements that other threads have just read and written.

    for (int i = threadIdx.x; i < rows * scaling.pairs; i += BLOCK) {
        const int r = i / scaling.pairs;
        const real scale = recipes[r].scale;
        if (scale == 0 || scale != scale) continue;
        const Pair pair = reinterpret_cast<const Pair*>(record_at(r) + PAIRS)[i % scaling.pairs];
        const int column = int(pair.column);
        const real value = column < scaling.tokens ? larger(smaller(pair.value, clamp), -clamp) : pair.value;
        if (column >= 0) narrow(scale * value, out[r * classes + column]);
    }
}
