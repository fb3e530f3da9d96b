// The end of stage 2: block 0 reduces the loss, and the blocks after it write each row's record, occupancy and
// weights. Any of the results may be null.
//
// Launch with BLOCK threads and 1 + ceil(rows / BLOCK) blocks; for CTC, where a warp takes a row,
// 1 + ceil(32 * rows / BLOCK); for the loss alone, one.

DEVICE void reduce_loss(const Batch& batch, int reduction, bool zero_infinity, real* loss, real* factor) {
    __shared__ double partial_sums[BLOCK / 32];
    double total = 0, labels = 0;
    for (int b = threadIdx.x; b < batch.batch; b += BLOCK) {
        const Utterance utterance = batch.utterances[b];
        double value = 0 - reported(utterance, log_z(batch, b, utterance));
        if (zero_infinity && value == infinity()) value = 0;
        if (reduction == NONE) loss[b] = real(value);
        total += value * SUM_SCALE;
        labels += utterance.label_count;
    }
    total = block_sum(total, partial_sums);
    labels = block_sum(labels, partial_sums);
    if (threadIdx.x) return;
    const double divisor = larger(reduction == MEAN ? batch.batch : reduction == TOKEN_MEAN ? labels : 1, 1.0);
    const real reduced = real(total / divisor / SUM_SCALE);
    const bool dropped = zero_infinity && reduction != NONE && reduced == infinity();  // Finite losses overflowed.
    if (reduction != NONE) *loss = dropped ? 0 : reduced;
    if (factor) *factor = dropped ? 0 : real(1 / divisor);
}

DEVICE void record_transducer(const Batch& batch, long long index, real* records, real* occupancies,
                              real* raw_weights) {
    const Cell cell = locate(batch, index, true);  // The reads outnumber the write, so they are what coalesces.
    const double log_total = log_z(batch, cell.b, cell.utterance);
    const bool on_paths = cell.live && !cell.utterance.bad && log_total > -infinity();

    real weights[EMISSIONS] = {};
    if (on_paths) {
#pragma unroll
        for (int k = 0; k < ARCS; ++k) {
            const Arc arc = arc_at(k);
#pragma unroll
            for (int i = 0; i < TERMS; ++i) {
                if (i >= arc.terms) break;
                weights[arc.emission[i]] += posterior(batch, arc, cell, cell.u - arc.ahead[i], log_total);
            }
        }
    }
    if (raw_weights) {
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e)
            raw_weights[cell.row * EMISSIONS + e] = cell.live && cell.utterance.bad ? real(not_a_number()) : weights[e];
    }
    const Occupancy occupancy = weigh(batch, cell, weights);
    if (occupancies) occupancies[cell.row] = occupancy.tokens;
    if (!records) return;

    Record record = {head_of(batch, cell, occupancy.tokens, batch.norms + cell.row)};
    if (on_paths)
        fill_pairs(record, batch, cell, batch.emissions[slot_of(batch, cell.b, cell.t, cell.u)], occupancy, weights);
    reinterpret_cast<Record*>(records)[cell.row] = record;
}

// Pair 0 is the blank's and pair k is label k - 1's. The first pair of each column takes the weights of the
// later ones, in order. The whole warp must call it.
DEVICE void record_ctc(const Batch& batch, long long row, real* records) {
    const Cell cell = locate(batch, row);
    const double log_total = log_z(batch, cell.b, cell.utterance);
    const bool on_paths = cell.live && !cell.utterance.bad && log_total > -infinity();
    const int lane = threadIdx.x % 32, used = on_paths ? cell.utterance.label_count + 1 : 0;
    const int* labels = labels_of(batch, cell.b);
    real* record = records + row * (PAIRS + 2 * (batch.max_labels + 1LL));
    Pair* pairs = reinterpret_cast<Pair*>(record + PAIRS);
    const auto through = [&](int node, int k) { return posterior(batch, arc_at(k % ARCS), cell, node, log_total); };

    real blank = 0;
    for (int u = lane; u < used; u += 32) {
        blank += through(2 * u, 0);
        if (labels[u] < 0) continue;
        real label = through(2 * u, 1) + through(2 * u, 2) + through(2 * u + 1, 0);
        (labels[u + 1] == labels[u] ? blank : label) += through(2 * u + 1, 1);
        pairs[u + 1] = {-1, label};
    }
    for (int k = used + lane; k <= batch.max_labels; k += 32) pairs[k] = {-1, 0};
    for (int gap = 16; gap > 0; gap /= 2) blank += __shfl_xor_sync(WHOLE_WARP, blank, gap);
    __syncwarp();  // The chains below read other lanes' weights, which then stay as they are.

    const int* next_same = next_same_of(batch, cell.b);
    for (int k = lane; k < used; k += 32) {
        if (next_same[k] < 0) continue;
        real weight = k ? pairs[k].value : blank;
        for (int same = next_same[k]; same; same = ~next_same[same]) weight += pairs[same].value;
        const double log_softmax = batch.emissions[slot_of(batch, cell.b, cell.t, max(2 * k - 1, 0))].of[0];
        pairs[k] = {real(k ? labels[k - 1] : batch.blank), value_of(batch, log_softmax, 1, weight)};
    }
    const real occupancy = cell.live && cell.utterance.bad ? real(not_a_number()) : real(on_paths);
    if (lane == 0) *reinterpret_cast<RecordHead*>(record) = head_of(batch, cell, occupancy, batch.norms + cell.row);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
finish(Batch batch, int reduction, int zero_infinity, real* loss, real* factor, real* records, real* occupancies,
       real* weights) {
    if (blockIdx.x == 0) {
        if (loss) reduce_loss(batch, reduction, zero_infinity, loss, factor);
        return;
    }
    const long long row = ((blockIdx.x - 1LL) * BLOCK + threadIdx.x) / (CTC ? 32 : 1);
    if (row >= batch.rows) return;  // For CTC a warp leaves whole.
    if (CTC) record_ctc(batch, row, records);
    else record_transducer(batch, row, records, occupancies, weights);
}
