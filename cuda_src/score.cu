// Stage 1: one read of each live row gives its softmax normaliser and its emissions.
//
// A block takes `tile` rows. One thread per row finds its cell; groups of `lanes` threads, a power of two
// up to 32, then reduce the rows; and the first thread writes the emissions.
// Launch with ceil(count / tile) blocks of BLOCK threads. Row i is row chosen[i] of the layout, or row i
// if `chosen` is null.

constexpr int IN_FLIGHT = 4;  // Vectors that a thread requests before it uses the first.

// A running maximum, and the sum of exp(x - peak). NaN or +inf makes the sum NaN.
struct Softmax {
    real peak = LOWEST, sum = 0;

    DEVICE void raise_to(real top) {
        top = larger(top, peak);
        sum *= exponential(peak - top);
        peak = top;
    }
    DEVICE void add(real x) { sum += exponential(x - peak); }
    DEVICE Norm norm() const { return {peak, sum == 0 ? real(1) : sum}; }  // A row of -inf stays at -inf.
};

// This lane's share of x[0 : count].
DEVICE Softmax reduce_share(const Stored* x, int count, int lane, int lanes) {
    const int head = min(count, to_boundary(x));
    const int vectors = (count - head) / VECTOR, peeled = count - vectors * VECTOR;
    const Vector* body = reinterpret_cast<const Vector*>(x + head);
    const auto peeled_at = [&](int i) { return x[i < head ? i : i + vectors * VECTOR]; };
    Stored first_peeled = {};  // Requested now and used last, so that its latency is hidden.
    if (lane < peeled) first_peeled = peeled_at(lane);

    Softmax softmax;
    for (int i = lane; i < vectors; i += IN_FLIGHT * lanes) {
        Vector loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (i + k * lanes < vectors) loaded[k] = body[i + k * lanes];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (i + k * lanes >= vectors) break;
            real top = loaded[k].get(0);
#pragma unroll
            for (int j = 1; j < VECTOR; ++j) top = larger(top, loaded[k].get(j));
            softmax.raise_to(top);
            Softmax part = {softmax.peak, 0};  // A sum per vector keeps a long row's rounding down.
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) part.add(loaded[k].get(j));
            softmax.sum += part.sum;
        }
    }
    for (int i = lane; i < peeled; i += lanes) {
        const real value = widen(i == lane ? first_peeled : peeled_at(i));
        softmax.raise_to(value);
        softmax.add(value);
    }
    return softmax;
}

// The whole warp must call it. A fixed order makes reruns bit-identical.
DEVICE Norm combine(Softmax softmax, int lanes) {
    real top = softmax.peak;
    for (int gap = lanes / 2; gap > 0; gap /= 2) top = larger(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
    softmax.raise_to(top);
    for (int gap = lanes / 2; gap > 0; gap /= 2) softmax.sum += __shfl_xor_sync(WHOLE_WARP, softmax.sum, gap);
    return softmax.norm();
}

// The peak and the log-sum are subtracted one after the other: beside a peak of 1e30, the log-sum would vanish.
DEVICE double log_softmax(real x, Norm norm) { return (double(x) - norm.peak) - logarithm(norm.sum); }

DEVICE void store(const Batch& batch, int b, int t, int u, Emissions emissions) {
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        if (emissions.of[e] < infinity()) continue;
        batch.utterances[b].bad = 1;  // Flagged here, since the cell may lie on no path.
        emissions.of[e] = -infinity();
    }
    batch.emissions[slot_of(batch, b, t, u)] = emissions;
}

DEVICE void store_transducer(const Batch& batch, const Cell& cell, const real* picks, Norm tokens) {
    Softmax durations;
#pragma unroll
    for (int e = TOKEN_EMISSIONS; e < EMISSIONS; ++e) durations.peak = larger(durations.peak, picks[e]);
#pragma unroll
    for (int e = TOKEN_EMISSIONS; e < EMISSIONS; ++e) durations.add(picks[e]);
    const Norm duration_norm = batch.from_log_probs ? tokens : durations.norm();
    Emissions emissions;
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e)
        emissions.of[e] = log_softmax(picks[e], e < TOKEN_EMISSIONS ? tokens : duration_norm) + bonus(batch, e, cell);
    store(batch, cell.b, cell.t, cell.u, emissions);
}

// One warp writes all the nodes of a CTC frame; _core/graph.py says what their three arcs emit.
DEVICE void store_ctc(const Batch& batch, const Cell& cell, const Stored* x, Norm norm) {
    const int* labels = labels_of(batch, cell.b);
    const double blank = log_softmax(widen(x[batch.blank]), norm), forbidden = -infinity();
    for (int node = threadIdx.x % 32; node <= last_node(cell.utterance); node += 32) {
        const int column = labels[node / 2];
        const double label = column < 0 ? forbidden : log_softmax(widen(x[column]), norm);
        const bool repeats = column >= 0 && labels[node / 2 + 1] == column;
        Emissions emissions = {};
        emissions.of[0] = node % 2 ? label : blank;
        emissions.of[1] = node % 2 && repeats ? blank : label;
        emissions.of[EMISSIONS - 1] = node % 2 || repeats ? forbidden : label;
        store(batch, cell.b, cell.t, node, emissions);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, EMISSIONS <= 3 ? RESIDENT : 1)
score(Batch batch, const Stored* logits, const long long* chosen, long long count, int classes, int tile, int lanes) {
    __shared__ bool live[BLOCK];
    __shared__ Norm norms[BLOCK];
    const long long first = (long long)blockIdx.x * tile, index = first + threadIdx.x;
    logits += first * classes;

    Cell cell = {};
    if (threadIdx.x < tile && index < count) cell = locate(batch, chosen ? chosen[index] : index);
    live[threadIdx.x] = cell.live;
    norms[threadIdx.x] = {0, 1};
    if (!__syncthreads_or(cell.live)) return;

    Stored picked[EMISSIONS] = {};  // Requested before the reduction and used after it.
    int label = -1;
    if (!CTC && cell.live) {
        const Stored* x = logits + (long long)threadIdx.x * classes;
        label = labels_of(batch, cell.b)[cell.u];
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e)
            if (e != LABEL || label >= 0) picked[e] = x[column_of(batch, e, label)];
    }

    // A group without a live row goes through the motions, so that the shuffles keep a full warp.
    for (int base = 0; base < tile && !batch.from_log_probs; base += BLOCK / lanes) {
        const int r = base + threadIdx.x / lanes, lane = threadIdx.x & (lanes - 1);
        const Softmax share = reduce_share(logits + (long long)r * classes, live[r] ? batch.tokens : 0, lane, lanes);
        const Norm norm = combine(share, lanes);
        if (lane == 0) norms[r] = norm;
    }
    __syncthreads();

    if (cell.live) batch.norms[cell.row] = norms[threadIdx.x];
    if (CTC) {
        for (int r = threadIdx.x / 32; r < tile; r += BLOCK / 32)
            if (live[r]) store_ctc(batch, locate(batch, first + r), logits + (long long)r * classes, norms[r]);
    } else if (cell.live) {
        real picks[EMISSIONS];
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e) picks[e] = e == LABEL && label < 0 ? real(-infinity()) : widen(picked[e]);
        store_transducer(batch, cell, picks, norms[threadIdx.x]);
    }
}
