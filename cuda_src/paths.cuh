// The results of a best path: see _core/paths.py.

// Writes utterance b's score, and for each label what stands if there is no path. Returns whether there is one.
// Every thread of the block must call it.
DEVICE bool start_results(const Paths& paths, int b, const Utterance& utterance, double best) {
    const real score = real(reported(utterance, best));
    const long long first = (long long)b * paths.columns;
    for (int u = threadIdx.x; u < paths.columns; u += blockDim.x) {
        paths.frames[first + u] = paths.durations[first + u] = -1;
        paths.label_scores[first + u] = u < utterance.label_count ? score : 0;
    }
    if (threadIdx.x == 0) paths.scores[b] = score;
    __syncthreads();  // The walk overwrites some of those.
    return score > -infinity() && best < infinity();
}
