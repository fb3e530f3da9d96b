// From a row's weights and emissions to its record, which _core/records.py describes.

struct alignas(EMISSIONS % 2 ? sizeof(Pair) : 16) Record {
    RecordHead head;
    Pair pairs[EMISSIONS];
};
struct Occupancy { real tokens, durations; };  // Of each softmax.

// Applies FastEmit to a transducer's weights, and sums them.
DEVICE Occupancy weigh(const Batch& batch, const Cell& cell, real* weights) {
    weights[LABEL] *= real(1 + batch.fastemit_lambda);
    Occupancy occupancy = {};
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) (e < TOKEN_EMISSIONS ? occupancy.tokens : occupancy.durations) += weights[e];
    if (cell.live && cell.utterance.bad) occupancy.tokens = not_a_number();
    return occupancy;
}

// `norm` is read only where there is a softmax that matters.
DEVICE RecordHead head_of(const Batch& batch, const Cell& cell, real occupancy, const Norm* norm) {
    if (batch.from_log_probs || !(occupancy > 0)) return {real(cell.b), 0, 0, occupancy};
    return {real(cell.b), norm->peak, 1 / norm->sum, occupancy};
}

DEVICE real value_of(const Batch& batch, double log_softmax, real occupancy, real weight) {
    return batch.from_log_probs ? -weight : occupancy * exponential(real(log_softmax)) - weight;
}

DEVICE void fill_pairs(Record& record, const Batch& batch, const Cell& cell, const Emissions emissions,
                       Occupancy occupancy, real* weights) {
    int label = labels_of(batch, cell.b)[cell.u];
    if (label == batch.blank) weights[BLANK] += weights[LABEL], label = -1;
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        const real total = e < TOKEN_EMISSIONS ? occupancy.tokens : occupancy.durations;
        record.pairs[e] = {real(column_of(batch, e, label)),
                           value_of(batch, emissions.of[e] - bonus(batch, e, cell), total, weights[e])};
    }
}
