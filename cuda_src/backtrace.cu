// Walks a Viterbi alpha back from the end node, taking the first arc that ties for the best, and writes each label's
// first frame and, unless `durations` is null, the frames that it takes.
// Launch with one block of any size per utterance.

// The label that a step of `du` from node u emits, or -1 for a blank. _core/graph.py says what CTC's steps are.
DEVICE int label_of(const int* labels, int u, int du) {
    if (!CTC) return du ? u : -1;
    const bool is_blank = u % 2 ? du && labels[u / 2] == labels[u / 2 + 1] : !du;
    return is_blank ? -1 : u / 2;
}

extern "C" __global__ void
backtrace(Batch batch, long long* frames, long long* durations, int columns, real* scores, double tolerance) {
    const int b = blockIdx.x;
    frames += (long long)b * columns;
    if (durations) durations += (long long)b * columns;
    for (int u = threadIdx.x; u < columns; u += blockDim.x) {
        frames[u] = -1;
        if (durations) durations[u] = -1;
    }
    __syncthreads();  // The walk overwrites some of those.
    if (threadIdx.x) return;

    const Utterance utterance = batch.utterances[b];
    const double best = log_z(batch, b, utterance);
    scores[b] = real(reported(utterance, best));
    if (utterance.bad || !(best > -infinity())) return;

    for (int t = utterance.frame_count, u = last_node(utterance); u > 0;) {
        const double floor = batch.alpha[slot_of(batch, b, t, u)] - tolerance;
        int dt = -1, du = 0;
#pragma unroll
        for (int k = ARCS - 1; k >= 0; --k) {
            const Arc arc = arc_at(k);
            if (!leaves(arc, utterance, t - arc.dt, u - arc.du)) continue;
            const long long source = slot_of(batch, b, t - arc.dt, u - arc.du);
            if (batch.alpha[source] + score_of(batch, arc, source) >= floor) dt = arc.dt, du = arc.du;
        }
        if (dt < 0) return;  // Scores so large that they overflowed.
        t -= dt, u -= du;
        const int label = label_of(labels_of(batch, b), u, du);
        if (label < 0) continue;
        frames[label] = t;
        if (durations) durations[label] = max(durations[label], 0LL) + dt;
    }
}
