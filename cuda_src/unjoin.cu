// The gradient of join.cu, added to the totals of the encoder and the predictor; either may be null.
//
// `lanes` threads, at least a warp's worth, own one row of one total, and each of them a vector of its units. They sum
// the cells that used the row in ascending order, so there are no atomics and reruns are bit-identical. A warp finds
// those cells for them, in the places that join.cu has noted.
//
// Launch with blocks of BLOCK threads for BLOCK / lanes rows each, of the utterances that the chunk holds. The
// predictor's rows come first, since they have the most cells, and the encoder's start a new block.

constexpr int LIST = 128;     // Cells that are looked up at once for a row.
constexpr int IN_FLIGHT = 2;  // Cells that a thread requests before it uses the first.

// `other` is the cell's t or u, whichever the row does not fix.
struct alignas(16) Found { int place, other; unsigned key; };

struct Row {
    bool of_predictor, exists;
    int b, position;
};

// The cell's place in the chunk, or -1. The places of other cells are stale or were never written.
DEVICE int place_of(const HiddenLayer& joiner, long long cell) {
    const unsigned place = joiner.places[cell];
    return place < unsigned(joiner.count) && joiner.cells[place] == cell ? int(place) : -1;
}

// Lists the row's cells from `base` on, and returns their number. The whole warp must call it.
DEVICE int find_cells(const HiddenLayer& joiner, const Row& row, int base, Found* list) {
    const int lane = threadIdx.x % 32, others = row.of_predictor ? joiner.max_frames : joiner.width;
    const long long lowest = joiner.cells[0], highest = joiner.cells[joiner.count - 1];
    int places[LIST / 32], count = 0;
#pragma unroll
    for (int k = 0; k < LIST / 32; ++k) {
        const int other = base + 32 * k + lane;
        const int t = row.of_predictor ? other : row.position, u = row.of_predictor ? row.position : other;
        const long long cell = ((long long)row.b * joiner.max_frames + t) * joiner.width + u;
        places[k] = other < others && cell >= lowest && cell <= highest ? place_of(joiner, cell) : -1;
    }
#pragma unroll
    for (int k = 0; k < LIST / 32; ++k) {
        const int other = base + 32 * k + lane;
        const int t = row.of_predictor ? other : row.position, u = row.of_predictor ? row.position : other;
        const unsigned found = __ballot_sync(WHOLE_WARP, places[k] >= 0);
        if (places[k] >= 0)
            list[count + __popc(found & ((1u << lane) - 1))] = {places[k], other, dropout_key(joiner, row.b, t, u)};
        count += __popc(found);
    }
    return count;
}

// Where a row's vectors are not aligned, its last one may be short: `units` is how many are left.
template <bool aligned>
DEVICE Vector load(const Stored* x, int units) {
    if (aligned) return *reinterpret_cast<const Vector*>(x);
    real values[VECTOR];
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values[j] = j < units ? widen(x[j]) : 0;
    Vector vector;
    vector.set(values);
    return vector;
}

// One thread's vector of units, from `first` on.
struct Units {
    int first;
    real inputs[VECTOR], sums[VECTOR];
    unsigned multipliers[VECTOR];

    template <bool aligned, bool drops>
    DEVICE void add(const HiddenLayer& joiner, const Stored* d_hidden, const Stored* others, const Found* list,
                    int count) {
#pragma unroll(aligned ? IN_FLIGHT : 1)
        for (int i = 0; i < count; ++i) {
            const Found cell = list[i];
            const Vector terms = load<aligned>(d_hidden + (long long)cell.place * joiner.size, joiner.size - first);
            const Vector other = load<aligned>(others + (long long)cell.other * joiner.size, joiner.size - first);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) {
                const real factor = slope(inputs[j] + other.get(j));
                const bool kept = !drops || cell.key * multipliers[j] >= cutoff_of(joiner, j);
                sums[j] += terms.get(j) * (kept ? factor : 0);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT > 1 ? 2 : 1)
unjoin(HiddenLayer joiner, const Stored* __restrict__ d_hidden, real* d_encoder, real* d_predictor, int first_utterance,
       int utterances, int lanes) {
    __shared__ Found lists[BLOCK / 32][LIST];
    __shared__ int counts[BLOCK / 32];
    __shared__ Row rows[BLOCK / 32];
    const int row_count = BLOCK / lanes;
    const long long predictor_blocks = ((long long)utterances * joiner.width + row_count - 1) / row_count;
    const bool of_predictor = blockIdx.x < predictor_blocks;
    const int own_axis = of_predictor ? joiner.width : joiner.max_frames;
    const int other_axis = of_predictor ? joiner.max_frames : joiner.width;
    real* total = of_predictor ? d_predictor : d_encoder;
    if (!total) return;

    if (threadIdx.x < BLOCK / 32) {
        const long long index = (blockIdx.x - (of_predictor ? 0 : predictor_blocks)) * row_count + threadIdx.x;
        const int b = first_utterance + int(index / own_axis);
        const bool exists = threadIdx.x < row_count && b < first_utterance + utterances && !has_no_upstream(joiner, b);
        rows[threadIdx.x] = {of_predictor, exists, b, int(index % own_axis)};
    }
    __syncthreads();
    const int warp = threadIdx.x / 32, slot = threadIdx.x / lanes;
    const Row &sought = rows[warp], &row = rows[slot];
    const auto offset = [&] { return ((long long)row.b * own_axis + row.position) * joiner.size; };
    const Stored* own = of_predictor ? joiner.predictor : joiner.encoder;
    const Stored* others = of_predictor ? joiner.encoder : joiner.predictor;
    const bool aligned = joiner.size % VECTOR == 0 && !(to_boundary(others) | to_boundary(d_hidden));

    for (int round = 0; round < joiner.size; round += lanes * VECTOR) {
        Units units = {round + int(threadIdx.x) % lanes * VECTOR};
        const bool works = row.exists && units.first < joiner.size;
        bool has_cells = false;
        for (int base = 0; base < other_axis; base += LIST) {
            __syncthreads();  // The last lists may still be in use.
            if (sought.exists) {
                const int count = find_cells(joiner, sought, base, lists[warp]);
                if (threadIdx.x % 32 == 0) counts[warp] = count;
            }
            __syncthreads();
            if (!works || !counts[slot]) continue;
            if (!has_cells) {
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) {
                    units.inputs[j] = units.first + j < joiner.size ? widen(own[offset() + units.first + j]) : 0;
                    units.multipliers[j] = drops(joiner) ? multiplier_of(joiner, units.first + j) : 0;
                }
            }
            has_cells = true;
            const Stored* terms = d_hidden + units.first;
            const Stored* addends = others + (long long)row.b * other_axis * joiner.size + units.first;
            if (!aligned) units.add<false, true>(joiner, terms, addends, lists[slot], counts[slot]);
            else if (drops(joiner)) units.add<true, true>(joiner, terms, addends, lists[slot], counts[slot]);
            else units.add<true, false>(joiner, terms, addends, lists[slot], counts[slot]);
        }
        if (!has_cells) continue;
        const real scale = real(joiner.keep_scale) * (joiner.side_scales ? joiner.side_scales[row.b] : 1);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j)
            if (units.first + j < joiner.size) total[offset() + units.first + j] += units.sums[j] * scale;
    }
}
