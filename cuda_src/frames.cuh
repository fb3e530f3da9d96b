// Best paths where an arc's score depends on the frame alone, and is read straight from logits [B, T, classes].
// _core/paths.py has the method. Every arc must lead to the next level, and cross at most WIDEST_STEP nodes.

struct alignas(2 * sizeof(real)) LogNorm { real peak, log_sum; };

DEVICE int levels_of(const Utterance& utterance) { return utterance.frame_count + SKEW * last_node(utterance); }

// The label that a step of `du` from node u emits, or -1 for a blank. _core/graph.py says what CTC's steps are.
DEVICE int label_of(const int* labels, int u, int du) {
    if (!CTC) return du ? u : -1;
    const bool is_blank = u % 2 ? du && labels[u / 2] == labels[u / 2 + 1] : !du;
    return is_blank ? -1 : u / 2;
}

// As log_softmax in softmax.cuh, with the logarithm taken once for the frame.
DEVICE double log_prob(const Batch& batch, const FrameLogits& frames, int b, int t, int column) {
    const long long row = (long long)b * batch.max_frames + t;
    const LogNorm norm = frames.norms[row];
    return (double(widen(frames.logits[row * frames.classes + column])) - norm.peak) - norm.log_sum;
}

// A kept level's alpha. The first level is not stored.
DEVICE double alpha_in(const double* level, const Batch& batch, int b, int u) {
    if (level) return level[(long long)b * batch.width + u];
    return u ? -infinity() : 0;
}

struct Entry { double alpha; int step; };

// What the arcs into one node score, at any level.
struct Node {
    int u, columns[ARCS];  // -1 for an arc that does not exist.
    double floors[ARCS];  // A gap's score for a blank, and the floor for a label.

    DEVICE Node(const Batch& batch, const FrameLogits& frames, int b, const Utterance& utterance, int u) : u(u) {
        const int* labels = labels_of(batch, b);
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const int du = arc_at(k).du, source = u - du;
            columns[k] = -1, floors[k] = 0;
            if (source < 0 || u > last_node(utterance)) continue;
            if (CTC && du == 2 && (source % 2 || labels[source / 2] == labels[source / 2 + 1])) continue;
            const int label = label_of(labels, source, du), done = CTC ? (source + 1) / 2 : source;
            columns[k] = label < 0 ? batch.blank : labels[label];
            floors[k] = label < 0 ? gap_score(batch, b, 0, done) : frames.floor;
        }
    }

    // Its alpha in the level after `level`, and the step of the first arc that ties for that. `earlier` points at this
    // node's place in `level`.
    DEVICE Entry enter(const Batch& batch, const FrameLogits& frames, int b, const Utterance& utterance, int level,
                       const double* earlier, double tolerance) const {
        double paths[ARCS];
        Entry entry = {-infinity(), 0};
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const int du = arc_at(k).du, t = level - SKEW * (u - du);
            paths[k] = -infinity();
            if (columns[k] < 0 || t < 0 || t >= utterance.frame_count) continue;
            paths[k] = earlier[-du] + larger(log_prob(batch, frames, b, t, columns[k]), floors[k]);
            entry.alpha = larger(entry.alpha, paths[k]);
        }
#pragma unroll
        for (int k = ARCS - 1; k >= 0; --k)
            if (paths[k] >= entry.alpha - tolerance) entry.step = arc_at(k).du;
        return entry;
    }
};
