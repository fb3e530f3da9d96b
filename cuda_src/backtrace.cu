// Walks a Viterbi alpha back from the end node, taking the first arc that ties for the best, and writes the
// frame of each label. Launch with one block of any size per utterance.
extern "C" __global__ void backtrace(Batch batch, long long* frames, int columns, real* scores, double tolerance) {
    const int b = blockIdx.x;
    frames += (long long)b * columns;
    for (int u = threadIdx.x; u < columns; u += blockDim.x) frames[u] = -1;
    __syncthreads();  // The walk overwrites some of those.
    if (threadIdx.x) return;

    const Utterance utterance = batch.utterances[b];
    const double best = log_z(batch, b, utterance);
    scores[b] = utterance.bad ? real(not_a_number()) : real(best);
    if (utterance.bad || !(best > -infinity())) return;

    for (int t = utterance.frame_count, u = utterance.label_count; u > 0;) {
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
        if (du) frames[u] = t;
    }
}
