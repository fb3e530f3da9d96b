// Walks each best path back through the stretch of levels that begins at `first`, whose alpha is in `kept`.
// It sweeps the stretch again over the nodes that can reach the one where the walk stands, and notes their best steps.
//
// Launch for each stretch, the last first, with one block of up to SWEEP_THREADS threads per utterance.

// Leaves the stretch's last level in `ring`, and returns the alpha of node `high` there.
DEVICE double sweep_again(const Batch& batch, const FrameLogits& frames, const Walk& walk, const Utterance& utterance,
                          const double* kept, int first, int levels, int low, int high, double tolerance) {
    const int b = blockIdx.x;
    double* ring = walk.ring + 2LL * b * walk.window;
    unsigned char* steps = walk.steps + (long long)b * walk.stretch * walk.window;
    for (int u = low + threadIdx.x; u <= high; u += blockDim.x) ring[u - low] = alpha_in(kept, batch, b, u);
    __syncthreads();  // Each level reads the one before.
    for (int level = 0; level < levels; ++level) {
        const double* earlier = ring + level % 2 * walk.window;
        double* later = ring + (level + 1) % 2 * walk.window;
        const int lowest = max(low, high - WIDEST_STEP * (levels - 1 - level));
        for (int u = lowest + threadIdx.x; u <= high; u += blockDim.x) {
            const Node node(batch, frames, b, utterance, u);
            const Entry entry = node.enter(batch, frames, b, utterance, first + level, earlier + (u - low), tolerance);
            later[u - low] = entry.alpha;
            steps[(long long)level * walk.window + (u - low)] = entry.step;
        }
        __syncthreads();
    }
    return ring[levels % 2 * walk.window + (high - low)];
}

// Once the path is whole. A label that takes no frame still has the score of one.
DEVICE void average_runs(const Batch& batch, const FrameLogits& frames, const Paths& paths,
                         const Utterance& utterance) {
    const int b = blockIdx.x;
    for (int u = threadIdx.x; u < utterance.label_count; u += blockDim.x) {
        const long long label = (long long)b * paths.columns + u;
        const int start = int(paths.frames[label]), length = max(int(paths.durations[label]), 1);
        double sum = 0;
        for (int t = start; t < start + length; ++t) sum += log_prob(batch, frames, b, t, labels_of(batch, b)[u]);
        paths.label_scores[label] = real(sum / length);
    }
}

extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, 1)
frame_walk(Batch batch, FrameLogits frames, Walk walk, Paths paths, const double* kept, int first) {
    const int b = blockIdx.x;
    const Utterance utterance = batch.utterances[b];
    const int remaining = levels_of(utterance) - first, levels = min(remaining, walk.stretch);
    if (first && remaining <= 0) return;
    const bool starts = remaining <= walk.stretch;
    const int high = starts ? last_node(utterance) : walk.reached[b], low = max(high - WIDEST_STEP * levels, 0);
    if (high < 0) return;  // There is no path.

    const double best = sweep_again(batch, frames, walk, utterance, kept, first, levels, low, high, paths.tolerance);
    if (starts && !start_results(paths, b, utterance, best)) {
        if (threadIdx.x == 0) walk.reached[b] = -1;
        return;
    }
    if (threadIdx.x == 0) {
        const unsigned char* steps = walk.steps + (long long)b * walk.stretch * walk.window;
        int u = high;
        for (int level = levels - 1; level >= 0; --level) {
            const int du = steps[(long long)level * walk.window + (u - low)];
            u -= du;
            const int emitted = label_of(labels_of(batch, b), u, du);
            if (emitted < 0) continue;
            const long long label = (long long)b * paths.columns + emitted;
            paths.frames[label] = first + level - SKEW * u;
            paths.durations[label] = max(paths.durations[label], 0LL) + 1 - SKEW * du;
        }
        walk.reached[b] = u;
    }
    __syncthreads();  // The other threads read the walk's results.
    if (first == 0) average_runs(batch, frames, paths, utterance);
}
