// From a row of logits to its softmax normaliser and its emissions.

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
DEVICE double log_softmax(double x, Norm norm) { return (x - norm.peak) - logarithm(norm.sum); }

// Groups of `lanes` threads reduce the block's live rows into `norms`. Every thread must call it.
DEVICE void normalise_tile(const Batch& batch, const Stored* logits, int classes, int tile, int lanes, const bool* live,
                           Norm* norms) {
    // A group without a live row goes through the motions, so that the shuffles keep a full warp.
    for (int base = 0; base < tile && !batch.from_log_probs; base += BLOCK / lanes) {
        const int r = base + threadIdx.x / lanes, lane = threadIdx.x & (lanes - 1);
        const Softmax share = reduce_share(logits + (long long)r * classes, live[r] ? batch.tokens : 0, lane, lanes);
        const Norm norm = combine(share, lanes);
        if (lane == 0) norms[r] = norm;
    }
    __syncthreads();
}

using Pick = decltype(widen(Stored{}));  // Log-probabilities may be wider than `real`.

// The logits of a transducer's emissions, as they are stored. Widening them would wait for the loads.
struct Picks {
    Stored of[EMISSIONS] = {};
    int label = -1;

    DEVICE void request(const Batch& batch, const Cell& cell, const Stored* row) {
        label = labels_of(batch, cell.b)[cell.u];
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e)
            if (e != LABEL || label >= 0) of[e] = row[column_of(batch, e, label)];
    }
    DEVICE void widen_into(Pick* logits) const {
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e) logits[e] = e == LABEL && label < 0 ? Pick(-infinity()) : widen(of[e]);
    }
};

// With sigma and the delay penalty. The durations have a softmax of their own.
DEVICE Emissions emissions_of(const Batch& batch, const Cell& cell, const Pick* logits, Norm tokens) {
    Softmax durations;
#pragma unroll
    for (int e = TOKEN_EMISSIONS; e < EMISSIONS; ++e) durations.peak = larger(durations.peak, real(logits[e]));
#pragma unroll
    for (int e = TOKEN_EMISSIONS; e < EMISSIONS; ++e) durations.add(logits[e]);
    const Norm duration_norm = batch.from_log_probs ? tokens : durations.norm();
    Emissions emissions;
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e)
        emissions.of[e] = log_softmax(logits[e], e < TOKEN_EMISSIONS ? tokens : duration_norm) + bonus(batch, e, cell);
    return emissions;
}
