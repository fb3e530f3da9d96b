// The screen: gives every live cell the emissions of a softmax over just the classes that its arcs use, and a mark.
// It writes no hidden layer. A cell is unsure unless every logit's square is provably below `room`.
//
// A block takes a patch of PATCH_FRAMES by SCREEN_POSITIONS cells, and a thread SCREEN_FRAMES frames at one position.
// The hidden units pass through shared memory a slab at a time, so that each is read once for the whole patch.
// Launch with batch * ceil(max_frames / PATCH_FRAMES) * ceil(width / SCREEN_POSITIONS) blocks of BLOCK threads.

constexpr int PATCH_FRAMES = BLOCK / SCREEN_POSITIONS * SCREEN_FRAMES;
constexpr int SLAB = 32;

struct alignas(SCREEN_FRAMES % 4 ? sizeof(real) : 16) Frames { real of[SCREEN_FRAMES]; };
struct alignas(2 * sizeof(real)) Position { real predictor, label_weight; };
struct alignas(EMISSIONS > 3 ? 16 : sizeof(real)) Common { real of[EMISSIONS - 1]; };  // The other emissions' weights.

// One spare column in each row spreads a column's writes over the banks.
struct Slab {
    Frames encoder[SLAB][PATCH_FRAMES / SCREEN_FRAMES + 1];
    Position positions[SLAB][SCREEN_POSITIONS + 1];
    Common common[SLAB];
};

struct Patch { int b, t, u; Utterance utterance; };

// Past an utterance's lengths its last row is read again, and past the last unit the weights are 0.
DEVICE void load(Slab& slab, const Batch& batch, const Joiner& joiner, const Layer& layer, const Patch& patch,
                 int base) {
    const int unit = threadIdx.x % SLAB, h = base + unit;
    const auto at = [&](const Stored* rows, long long row) {
        return h < joiner.size ? widen(rows[row * joiner.size + h]) : 0;
    };
#pragma unroll
    for (int k = 0; k < PATCH_FRAMES * SLAB / BLOCK; ++k) {
        const int i = threadIdx.x / SLAB + k * (BLOCK / SLAB), t = min(patch.t + i, patch.utterance.frame_count - 1);
        slab.encoder[unit][i / SCREEN_FRAMES].of[i % SCREEN_FRAMES] =
            at(joiner.encoder, (long long)patch.b * batch.max_frames + t);
    }
#pragma unroll
    for (int k = 0; k < SCREEN_POSITIONS * SLAB / BLOCK; ++k) {
        const int i = threadIdx.x / SLAB + k * (BLOCK / SLAB), u = min(patch.u + i, patch.utterance.label_count);
        const int label = max(labels_of(batch, patch.b)[u], 0);
        slab.positions[unit][i] = {at(joiner.predictor, (long long)patch.b * batch.width + u), at(layer.weight, label)};
    }
    for (int e = BLANK + threadIdx.x / SLAB; e < EMISSIONS; e += BLOCK / SLAB)
        slab.common[unit].of[e - BLANK] = at(layer.weight, column_of(batch, e, 0));
}

struct Sums { real logits[SCREEN_FRAMES][EMISSIONS], squares[SCREEN_FRAMES]; };

template <bool drops>
DEVICE void accumulate(Sums& sums, const Slab& slab, const Joiner& joiner, const unsigned* keys, int base) {
#pragma unroll 4
    for (int unit = 0; unit < SLAB; ++unit) {
        const Frames frames = slab.encoder[unit][threadIdx.x / SCREEN_POSITIONS];
        const Position position = slab.positions[unit][threadIdx.x % SCREEN_POSITIONS];
        const Common common = slab.common[unit];
#pragma unroll
        for (int i = 0; i < SCREEN_FRAMES; ++i) {
            real hidden = activate(frames.of[i] + position.predictor);
            if (drops) hidden *= dropout_factor(joiner, keys[i], base + unit);
            sums.squares[i] += hidden * hidden;
            sums.logits[i][LABEL] += hidden * position.label_weight;
#pragma unroll
            for (int e = BLANK; e < EMISSIONS; ++e) sums.logits[i][e] += hidden * common.of[e - BLANK];
        }
    }
}

// The largest of the classes' squared sizes, or more; infinite if one is NaN. Every thread must call it.
DEVICE real largest_size(const Layer& layer) {
    __shared__ real per_warp[BLOCK / 32];
    real top = 1;  // The hidden layer itself must fit too.
    for (int v = threadIdx.x; v < layer.classes; v += BLOCK)
        top = layer.sizes[v] == layer.sizes[v] ? larger(top, layer.sizes[v]) : real(infinity());
    for (int gap = 16; gap > 0; gap /= 2) top = larger(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = top;
    __syncthreads();
    for (int warp = 0; warp < BLOCK / 32; ++warp) top = larger(top, per_warp[warp]);
    return top;
}

DEVICE void store_bounds(const Batch& batch, const Layer& layer, const Cell& cell, real* logits, bool sure) {
    const int label = labels_of(batch, cell.b)[cell.u];
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        const bool exists = sure && (e != LABEL || label >= 0);
        logits[e] = exists ? logits[e] + widen(layer.bias[column_of(batch, e, label)]) : real(-infinity());
    }
    Softmax tokens;
#pragma unroll
    for (int e = 0; e < TOKEN_EMISSIONS; ++e) tokens.peak = larger(tokens.peak, logits[e]);
#pragma unroll
    for (int e = 0; e < TOKEN_EMISSIONS; ++e)
        if (e != LABEL || label != batch.blank) tokens.add(logits[e]);  // A label that is the blank counts once.
    const Norm norm = batch.from_log_probs ? Norm{0, 1} : tokens.norm();
    batch.emissions[slot_of(batch, cell.b, cell.t, cell.u)] = emissions_of(batch, cell, logits, norm);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
screen(Batch batch, Joiner joiner, Layer layer, unsigned char* marks, double room) {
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
        load(slab, batch, joiner, layer, patch, base);
        __syncthreads();
        if (any_live && joiner.cutoff) accumulate<true>(sums, slab, joiner, keys, base);
        else if (any_live) accumulate<false>(sums, slab, joiner, keys, base);
        __syncthreads();  // The next slab overwrites this one.
    }

    const real largest = largest_size(layer);
#pragma unroll
    for (int i = 0; i < SCREEN_FRAMES; ++i) {
        const Cell cell = {b, first_t + i, u, patch.utterance, row_of(first_t + i), true};
        if (cell.row < 0) continue;
        const bool sure = (sums.squares[i] + 1) * largest < real(room);  // By Cauchy and Schwarz; the 1 meets the bias.
        store_bounds(batch, layer, cell, sums.logits[i], sure);
        marks[cell.row] = !sure ? UNSCORED | UNSURE : batch.from_log_probs ? 0 : UNSCORED;
    }
}
