// From the gradient of each cell's emissions, makes what additive_collect.cu sums.
//
// `sums` becomes occupancy / sum, which the caller's library multiplies by each side's exponentials. A cell whose
// sum may have underflowed gets 0 there, and its normaliser in `direct`. `values` gets, for each cell, what to add
// to each emission's class, and then the occupancy if the cell is such a one, or else 0.
// Launch with a thread for each cell, in blocks of BLOCK.
extern "C" __global__ void __launch_bounds__(BLOCK, 1)
additive_weigh(Batch batch, Sides sides, const real* d_emissions, double* sums, real* values, LogNorm* direct) {
    const long long index = (long long)blockIdx.x * BLOCK + threadIdx.x;
    if (index >= batch.rows) return;
    const Cell cell = locate(batch, index);
    real grad[EMISSIONS] = {}, tokens = 0, durations = 0;  // The last two are occupancies.
    bool used = false;
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        if (cell.live && (e != LABEL || cell.u < cell.utterance.label_count)) grad[e] = d_emissions[index * EMISSIONS + e];
        (e < TOKEN_EMISSIONS ? tokens : durations) -= grad[e];
        used |= grad[e] != 0;
    }

    double ratio = 0;
    const bool unsafe = used && sums[index] < SAFE_SUM;
    if (used) {
        const CellLogits logits(batch, sides, cell.b, cell.t, cell.u);
        if (unsafe) direct[index] = normalise_tokens(batch, logits);
        else ratio = tokens / sums[index];
        const LogNorm norm = normalise_durations(batch, logits);
#pragma unroll
        for (int e = TOKEN_EMISSIONS; e < EMISSIONS; ++e)
            grad[e] += durations * exponential(real(norm.of(logits.duration(fixed_class(batch, e)))));
    }
    sums[index] = ratio;
    real* own = values + index * (EMISSIONS + 1);
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) own[e] = grad[e];
    own[EMISSIONS] = unsafe ? tokens : 0;
}
