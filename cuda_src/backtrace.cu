// Walks a transducer's Viterbi alpha back from the end node, taking the first arc that ties for the best.
// Launch with one block of any size per utterance. Unless `entries` is null, it goes on past the first label.

extern "C" __global__ void backtrace(Batch batch, Paths paths) {
    const int b = blockIdx.x;
    const Utterance utterance = batch.utterances[b];
    const long long first_label = (long long)b * paths.columns, first_frame = (long long)b * batch.max_frames;
    for (int t = threadIdx.x; paths.entries && t < batch.max_frames; t += blockDim.x)
        paths.entries[first_frame + t] = -1, paths.blank_arcs[first_frame + t] = 0;
    for (int u = threadIdx.x; paths.entries && u < paths.columns; u += blockDim.x) paths.label_arcs[first_label + u] = 0;
    if (!start_results(paths, b, utterance, log_z(batch, b, utterance)) || threadIdx.x) return;

    for (int t = utterance.frame_count, u = utterance.label_count; u > 0 || (paths.entries && t > 0);) {
        const double floor = batch.alpha[slot_of(batch, b, t, u)] - paths.tolerance;
        int dt = -1, du = 0;
        double taken = 0;
#pragma unroll
        for (int k = ARCS - 1; k >= 0; --k) {
            const Arc arc = arc_at(k);
            if (!leaves(batch, arc, utterance, t - arc.dt, u - arc.du)) continue;
            const long long source = slot_of(batch, b, t - arc.dt, u - arc.du);
            const double score = arc.terms ? score_of(batch, arc, source) : gap_score(batch, b, t - arc.dt, u);
            if (batch.alpha[source] + score >= floor) dt = arc.dt, du = arc.du, taken = score;
        }
        if (dt < 0) return;  // Scores so large that they overflowed.
        t -= dt, u -= du;
        if (paths.entries) {
            paths.entries[first_frame + t] = u;
            (du ? paths.label_arcs[first_label + u] : paths.blank_arcs[first_frame + t]) = taken;
        }
        if (!du) continue;
        const double emission = batch.emissions[slot_of(batch, b, t, u)].of[LABEL];
        paths.frames[first_label + u] = t;
        paths.durations[first_label + u] = dt;
        paths.label_scores[first_label + u] = real(emission - bonus(batch, LABEL, {b, t, u, utterance}));
    }
}
