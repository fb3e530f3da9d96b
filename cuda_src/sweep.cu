// Stage 2: alpha and beta over the table of arcs, level by level, in float64. VITERBI takes maxima for sums.
//
// Launch with grid = (batch, 1 for alpha alone or 2 for both), and up to SWEEP_THREADS threads. If there is a
// thread for each position of a level, `ring_levels` may be a power of two beyond any arc's reach, with that many
// levels of doubles in shared memory. Otherwise it is 0.

// A level takes less time than a load from global memory, so emissions are fetched this many levels ahead.
constexpr int AHEAD = ARCS * TERMS <= 2 ? 4 : ARCS * TERMS <= 4 ? 2 : 1;
// With more arcs than this, the registers cannot hold a level in advance.
constexpr bool FEW_ARCS = ARCS * TERMS * sizeof(real) <= 96;

struct Terms { double of[ARCS][TERMS]; };
struct Scores { double of[ARCS]; };

// A call in float64: inlined once for each of many arcs, it would spill registers.
DEVICE float share_of(float gap) { return exponential(smaller(gap, 0.0f)); }
__device__ __noinline__ double share_of(double gap) { return exponential(smaller(gap, 0.0)); }

// The gaps below the maximum are small, so their exp and log lose nothing in `real`.
DEVICE double combine(const Scores& paths) {
    double top = paths.of[0];
#pragma unroll
    for (int k = 1; k < ARCS; ++k) top = paths.of[k] > top ? paths.of[k] : top;
    if (VITERBI) return top;
    // Where every path is -inf a gap is NaN, which counts as 0; the result is -inf all the same.
    real sum = 0;
    if (ARCS == 2) {
        sum = 1 + share_of(real(-fabs(paths.of[0] - paths.of[ARCS - 1])));
    } else {
#pragma unroll
        for (int k = 0; k < ARCS; ++k) sum += share_of(real(paths.of[k] - top));
    }
    return top + logarithm(sum);
}

// Alpha gathers the arcs that enter a node, and beta those that leave it.
//
// A level's latency is the whole cost, and most of that is index arithmetic. So a thread keeps to one position
// of the level (u, or t where that axis is the shorter), and works out once at which levels each arc exists.
template <bool forward, bool in_ring>
struct Track {
    static constexpr int TOWARD = forward ? -1 : 1;  // Where an arc's other end lies.
    const Batch& batch;
    double* ring;
    int ring_mask, position, pitch, last_level;
    bool is_origin;
    long long slot;  // In level 0.
    unsigned node_levels, arc_levels[ARCS];  // At how many levels the node and each arc exist.
    int first_arc_level[ARCS], neighbours[ARCS];

    DEVICE Track(const Batch& batch, const Utterance& utterance, int position, double* ring, int ring_levels)
        : batch(batch), ring(ring), ring_mask(ring_levels - 1), position(position) {
        const bool by_t = by_frame(batch);
        const int last = last_node(utterance), extent = by_t ? utterance.frame_count : last;
        pitch = by_t ? batch.u_stride : batch.t_stride;
        last_level = utterance.frame_count + SKEW * last;
        is_origin = position == (forward ? 0 : extent);
        slot = blockIdx.x * batch.slots + position;
        node_levels = position > extent ? 0 : 1 + (by_t ? last : utterance.frame_count);
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const Arc arc = arc_at(k);
            const int across = by_t ? arc.dt : arc.du, along = by_t ? arc.du : arc.dt;
            const int last_t = last_frame_of(batch, arc, utterance), last_u = last - arc.du;
            const int source = position - forward * across;
            const bool possible = source >= 0 && source <= (by_t ? last_t : last_u);
            arc_levels[k] = possible ? max(0, 1 + (by_t ? last_u : last_t)) : 0;
            first_arc_level[k] = SKEW * position + forward * along;
            neighbours[k] = possible ? position + TOWARD * across : 0;
        }
    }

    DEVICE int level_at(int step) const { return forward ? step : last_level - step; }

    // Only requests the emissions: adding them up here would wait for them.
    DEVICE Terms fetch(int step) const {
        const int level = level_at(step);
        const long long own = slot + (long long)level * pitch;
        Terms terms;
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const Arc arc = arc_at(k);
            const bool exists = unsigned(level - first_arc_level[k]) < arc_levels[k];
            const long long source = forward ? own - slot_of(batch, 0, arc.dt, arc.du) : own;
#pragma unroll
            for (int i = 0; i < TERMS; ++i)
                if (i < arc.terms) terms.of[k][i] = exists ? term_of(batch, arc, i, source) : double(-infinity());
            if (!arc.terms) terms.of[k][0] = exists ? gap_from(level - forward) : double(-infinity());
        }
        return terms;
    }

    // A gap leads to the next level. Where t indexes a level, it also leads to the next position.
    DEVICE double gap_from(int level) const {
        const int t = by_frame(batch) ? position - forward : level - SKEW * position;
        return gap_score(batch, blockIdx.x, t, by_frame(batch) ? level - t : position);
    }

    DEVICE void visit(int step, Scores paths) const {
        const int level = level_at(step);
        double* node = (forward ? batch.alpha : batch.beta) + slot + (long long)level * pitch;
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const Arc arc = arc_at(k);
            if (in_ring) paths.of[k] += ring[((step - arc.dt - SKEW * arc.du) & ring_mask) * pitch + neighbours[k]];
            else if (paths.of[k] > -infinity()) paths.of[k] += node[TOWARD * slot_of(batch, 0, arc.dt, arc.du)];
        }
        double value = combine(paths);
        if (step == 0 && is_origin) value = 0;
        if (in_ring && node_levels) ring[(step & ring_mask) * pitch + position] = value;
        if (unsigned(level - SKEW * position) < node_levels) *node = value;
    }
};

DEVICE Scores add_up(const Terms& terms) {
    Scores scores;
#pragma unroll
    for (int k = 0; k < ARCS; ++k)
        scores.of[k] = arc_at(k).terms > 1 ? terms.of[k][0] + terms.of[k][TERMS - 1] : terms.of[k][0];
    return scores;
}

// A thread for each position, the ring in shared memory, and the emissions fetched ahead.
template <bool forward>
DEVICE void sweep_narrow(const Batch& batch, const Utterance& utterance, double* ring, int ring_levels) {
    const Track<forward, true> track(batch, utterance, threadIdx.x, ring, ring_levels);
    Terms coming[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) coming[i] = track.fetch(i);
    for (int i = threadIdx.x; i < ring_levels * track.pitch; i += blockDim.x) ring[i] = -infinity();
    __syncthreads();  // An arc that does not exist still reads the ring, and must not find a NaN.
    for (int base = 0; base <= track.last_level; base += AHEAD) {  // Steps past the last level write nothing.
        Scores scores[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) scores[i] = add_up(coming[i]);
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) coming[i] = track.fetch(base + AHEAD + i);
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            track.visit(base + i, scores[i]);
            __syncthreads();  // The next level reads this one, and overwrites the ring's oldest.
        }
    }
}

// Any size: threads stride over a level, and earlier levels are read from global memory.
template <bool forward>
DEVICE void sweep_wide(const Batch& batch, const Utterance& utterance) {
    const int last = last_node(utterance), extent = by_frame(batch) ? utterance.frame_count : last;
    for (int step = 0; step <= utterance.frame_count + SKEW * last; ++step) {
        for (int position = threadIdx.x; position <= extent; position += blockDim.x) {
            const Track<forward, false> track(batch, utterance, position, nullptr, 0);
            track.visit(step, add_up(track.fetch(step)));
        }
        __syncthreads();  // The next level reads this one.
    }
}

extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, 1) sweep(Batch batch, int ring_levels) {
    DYNAMIC_SHARED(double, ring);
    const Utterance utterance = batch.utterances[blockIdx.x];
    if (blockIdx.y == 0) {
        if (FEW_ARCS && ring_levels) sweep_narrow<true>(batch, utterance, ring, ring_levels);
        else sweep_wide<true>(batch, utterance);
    } else {
        if (FEW_ARCS && ring_levels) sweep_narrow<false>(batch, utterance, ring, ring_levels);
        else sweep_wide<false>(batch, utterance);
    }
}
