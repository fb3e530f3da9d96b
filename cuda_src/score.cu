// Stage 1: one read of each live row gives its softmax normaliser and its emissions.
//
// A block takes `tile` rows. One thread per row finds its cell; groups of `lanes` threads, a power of two
// up to 32, then reduce the rows; and the first thread writes the emissions.
// Launch with ceil(count / tile) blocks of BLOCK threads. Row i is row chosen[i] of the layout, or row i
// if `chosen` is null.

DEVICE void store(const Batch& batch, int b, int t, int u, Emissions emissions) {
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        if (emissions.of[e] < infinity()) continue;
        batch.utterances[b].bad = 1;  // Flagged here, since the cell may lie on no path.
        emissions.of[e] = -infinity();
    }
    batch.emissions[slot_of(batch, b, t, u)] = emissions;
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

    Picks picks;  // Requested before the reduction and used after it.
    if (!CTC && cell.live) picks.request(batch, cell, logits + (long long)threadIdx.x * classes);
    normalise_tile(batch, logits, classes, tile, lanes, live, norms);

    if (cell.live && batch.norms) batch.norms[cell.row] = norms[threadIdx.x];
    if (CTC) {
        for (int r = threadIdx.x / 32; r < tile; r += BLOCK / 32)
            if (live[r]) store_ctc(batch, locate(batch, first + r), logits + (long long)r * classes, norms[r]);
    } else if (cell.live) {
        Pick picked[EMISSIONS];
        picks.widen_into(picked);
        store(batch, cell.b, cell.t, cell.u, emissions_of(batch, cell, picked, norms[threadIdx.x]));
    }
}
