// The screen: gives every live cell a mark, and upper bounds on its emissions from a softmax over just the classes that
// its arcs use. It writes no hidden layer. A cell is unsure unless every logit's square is provably below the room.
//
// A block takes a patch of PATCH_FRAMES by SCREEN_POSITIONS cells, and a thread SCREEN_FRAMES frames at one position.
// The hidden units pass through shared memory a slab at a time, so that each is read once for the whole patch.
// Launch with batch * ceil(max_frames / PATCH_FRAMES) * ceil(width / SCREEN_POSITIONS) blocks of BLOCK threads.

constexpr int PATCH_FRAMES = BLOCK / SCREEN_POSITIONS * SCREEN_FRAMES;
constexpr int SLAB = 32;

// A logistic activation of e + p needs only the product of exp(rate * e) and exp(rate * p), so a slab holds those.
constexpr bool CAN_FACTOR = LOGISTIC_GAIN != 0 && sizeof(real) == 4;
// Otherwise bfloat16's rounding of the hidden layer is repeated here, which costs less than allowing for it.
constexpr bool ROUNDS_HIDDEN = STORED_TYPE == BFLOAT16 && !CAN_FACTOR;

struct alignas(SCREEN_FRAMES % 4 ? sizeof(real) : 16) FrameGroup { real of[SCREEN_FRAMES]; };
struct alignas(2 * sizeof(real)) Position { real predictor, label_weight; };
struct alignas(EMISSIONS > 2 ? 16 : 8) Common { real weights[EMISSIONS - 1]; unsigned multiplier; };  // After the label.

// One spare column in each row spreads a column's writes over the banks.
struct Slab {
    FrameGroup encoder[SLAB][PATCH_FRAMES / SCREEN_FRAMES + 1];
    Position positions[SLAB][SCREEN_POSITIONS + 1];
    Common common[SLAB];
};

struct Patch { int b, t, u; Utterance utterance; };

// Fills the slab, and returns whether its inputs are factored. Every thread must call it.
// Past an utterance's lengths its last row is read again, and past the last unit the weights are 0.
DEVICE bool load(Slab& slab, const Batch& batch, const HiddenLayer& joiner, const Layer& layer, const Patch& patch,
                 int base) {
    constexpr int STEP = BLOCK / SLAB;
    const int unit = threadIdx.x % SLAB, h = base + unit, first = threadIdx.x / SLAB;
    const auto at = [&](const Stored* rows, long long row) {
        return h < joiner.size ? widen(rows[row * joiner.size + h]) : 0;
    };
    real frames[PATCH_FRAMES / STEP];
    Position positions[SCREEN_POSITIONS / STEP];
    bool plain = !CAN_FACTOR || batch.from_log_probs;  // Raw scores are final, so they need every digit.
#pragma unroll
    for (int k = 0; k < PATCH_FRAMES / STEP; ++k) {
        const int t = min(patch.t + first + k * STEP, patch.utterance.frame_count - 1);
        frames[k] = at(joiner.encoder, (long long)patch.b * batch.max_frames + t);
        plain |= !(fabs(frames[k]) <= real(LARGEST_FACTORED));
    }
#pragma unroll
    for (int k = 0; k < SCREEN_POSITIONS / STEP; ++k) {
        const int u = min(patch.u + first + k * STEP, patch.utterance.label_count);
        const int label = max(labels_of(batch, patch.b)[u], 0);
        positions[k] = {at(joiner.predictor, (long long)patch.b * batch.width + u), at(layer.weight, label)};
        plain |= !(fabs(positions[k].predictor) <= real(LARGEST_FACTORED));
    }
    const bool factored = !__syncthreads_or(plain) && CAN_FACTOR;  // The barrier also ends the use of the last slab.

    const auto staged = [&](real x) { return factored ? exponential(real(LOGISTIC_RATE) * x) : x; };
#pragma unroll
    for (int k = 0; k < PATCH_FRAMES / STEP; ++k) {
        const int i = first + k * STEP;
        slab.encoder[unit][i / SCREEN_FRAMES].of[i % SCREEN_FRAMES] = staged(frames[k]);
    }
#pragma unroll
    for (int k = 0; k < SCREEN_POSITIONS / STEP; ++k)
        slab.positions[unit][first + k * STEP] = {staged(positions[k].predictor), positions[k].label_weight};
    for (int e = BLANK + first; e < EMISSIONS; e += STEP)
        slab.common[unit].weights[e - BLANK] = at(layer.weight, column_of(batch, e, 0));
    if (first == STEP - 1) slab.common[unit].multiplier = multiplier_of(joiner, h);
    __syncthreads();
    return factored;
}

// The hidden layer's squares are summed before dropout, which must not hide a NaN.
struct Sums { real logits[SCREEN_FRAMES][EMISSIONS], squares[SCREEN_FRAMES]; };

DEVICE real hidden_of_factors(real product_plus_one) {
    return fmaf(LOGISTIC_GAIN, __fdividef(1, product_plus_one), LOGISTIC_OFFSET);
}

// Unless it rounds the hidden layer, it leaves out the dropout's scale.
template <bool factored, bool drops>
DEVICE void accumulate(Sums& sums, const Slab& slab, const HiddenLayer& joiner, const unsigned* keys) {
#pragma unroll(sizeof(real) == 4 ? 8 : 2)
    for (int unit = 0; unit < SLAB; ++unit) {
        const FrameGroup frames = slab.encoder[unit][threadIdx.x / SCREEN_POSITIONS];
        const Position position = slab.positions[unit][threadIdx.x % SCREEN_POSITIONS];
        const Common common = slab.common[unit];
#pragma unroll
        for (int i = 0; i < SCREEN_FRAMES; ++i) {
            real hidden = factored ? hidden_of_factors(frames.of[i] * position.predictor + 1)
                                   : activate(frames.of[i] + position.predictor);
            if (ROUNDS_HIDDEN) hidden = rounded_to_bfloat16(drops ? hidden * real(joiner.keep_scale) : hidden);
            sums.squares[i] += hidden * hidden;
            if (drops && keys[i] * common.multiplier < cutoff_of(joiner, unit)) continue;
            sums.logits[i][LABEL] += hidden * position.label_weight;
#pragma unroll
            for (int e = BLANK; e < EMISSIONS; ++e) sums.logits[i][e] += hidden * common.weights[e - BLANK];
        }
    }
}

// The log-softmax of logits[first : stop], each with its own logit as high as a matmul may make it and the others' as
// low. `twin` is an emission that has the class of another, and so counts once.
template <int first, int stop>
DEVICE void bound(const real* logits, const real* slack, int twin, Emissions& bounds) {
    Softmax lowest;
#pragma unroll
    for (int e = first; e < stop; ++e) lowest.peak = larger(lowest.peak, e == twin ? LOWEST : logits[e] - slack[e]);
#pragma unroll
    for (int e = first; e < stop; ++e)
        if (e != twin) lowest.add(logits[e] - slack[e]);
#pragma unroll
    for (int e = first; e < stop; ++e) bounds.of[e] = smaller(log_softmax(logits[e] + slack[e], lowest.norm()), 0.0);
}

// `error` is how far a product with weights of norm 1 may be off.
DEVICE Emissions bounds_of(const Batch& batch, const Layer& layer, const Cell& cell, real* logits, real error,
                           real logit_rounding) {
    const int label = labels_of(batch, cell.b)[cell.u];
    real slack[EMISSIONS];
    Emissions bounds;
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        const int column = column_of(batch, e, label);
        bounds.of[e] = logits[e] = column < 0 ? real(-infinity()) : logits[e] + widen(layer.bias[column]);
        slack[e] = smaller(fabs(logits[e]), -LOWEST) * logit_rounding + error * sqrt(layer.squared_norms[max(column, 0)]);
    }
    if (!batch.from_log_probs) {
        bound<0, TOKEN_EMISSIONS>(logits, slack, label == batch.blank ? LABEL : -1, bounds);
        bound<TOKEN_EMISSIONS, EMISSIONS>(logits, slack, -1, bounds);
    }
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) bounds.of[e] += bonus(batch, e, cell);
    return bounds;
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
screen(Batch batch, HiddenLayer joiner, Layer layer, unsigned char* marks, Rounding rounding) {
    __shared__ Slab slab;
    const int across = (batch.width + SCREEN_POSITIONS - 1) / SCREEN_POSITIONS;
    const int down = (batch.max_frames + PATCH_FRAMES - 1) / PATCH_FRAMES, b = blockIdx.x / across / down;
    const Patch patch = {b, int(blockIdx.x / across % down) * PATCH_FRAMES, int(blockIdx.x % across) * SCREEN_POSITIONS,
                         batch.utterances[b]};
    const int first_t = patch.t + threadIdx.x / SCREEN_POSITIONS * SCREEN_FRAMES;
    const int u = patch.u + threadIdx.x % SCREEN_POSITIONS;
    const auto row_of = [&](int t) {  // Or -1 for a cell that is not live.
        if (t >= patch.utterance.frame_count || u > patch.utterance.label_count) return -1LL;
        const long long frame = (long long)b * batch.max_frames + t;
        const int offset = u - (batch.band_starts ? batch.band_starts[frame] : 0);
        return offset >= 0 && offset < batch.span ? frame * batch.span + offset : -1LL;
    };

    bool any_live = false;
    unsigned keys[SCREEN_FRAMES];
#pragma unroll
    for (int i = 0; i < SCREEN_FRAMES; ++i) {
        any_live |= row_of(first_t + i) >= 0;
        keys[i] = dropout_key(joiner, b, first_t + i, u);
    }
    if (!__syncthreads_or(any_live)) return;

    Sums sums = {};
    for (int base = 0; base < joiner.size; base += SLAB) {
        const bool factored = load(slab, batch, joiner, layer, patch, base);
        if (!any_live) continue;
        if (factored && drops(joiner)) accumulate<true, true>(sums, slab, joiner, keys);
        else if (factored) accumulate<true, false>(sums, slab, joiner, keys);
        else if (drops(joiner)) accumulate<false, true>(sums, slab, joiner, keys);
        else accumulate<false, false>(sums, slab, joiner, keys);
    }

    const real largest = largest_squared_norm(layer, true), scale = ROUNDS_HIDDEN ? 1 : real(joiner.keep_scale);
#pragma unroll
    for (int i = 0; i < SCREEN_FRAMES; ++i) {
        const Cell cell = {b, first_t + i, u, patch.utterance, row_of(first_t + i), true};
        if (cell.row < 0) continue;
        // By Cauchy and Schwarz. The 1 meets the bias, and the size stands for errors that do not shrink with a unit.
        const bool sure = (sums.squares[i] * scale * scale + 1) * largest < real(rounding.room);
        const real error = scale * ((ROUNDS_HIDDEN ? 0 : real(rounding.operands)) * sqrt(sums.squares[i]) +
                                    real(rounding.sums) * sqrt(sums.squares[i] + joiner.size));
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e) sums.logits[i][e] *= scale;
        Emissions bounds = bounds_of(batch, layer, cell, sums.logits[i], error, real(rounding.logits));
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e) bounds.of[e] = sure ? bounds.of[e] : double(-infinity());
        batch.emissions[slot_of(batch, b, cell.t, u)] = bounds;
        marks[cell.row] = !sure ? UNSCORED | UNSURE : batch.from_log_probs ? 0 : UNSCORED;
    }
}
