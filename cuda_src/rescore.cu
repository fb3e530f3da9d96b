// The fused joiner's backward: the records of a chunk, from forward's weights and the softmax of this pass's logits.
// It also fills `bias_inputs`, [count, SUMMING_ROWS], with ones, for the matmul that sums the bias's gradient.
// Launch as score.cu. Every chosen row is live.

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
rescore(Batch batch, const Stored* logits, const long long* chosen, long long count, int classes, int tile, int lanes,
        const real* weights, Record* records, Stored* bias_inputs) {
    __shared__ bool live[BLOCK];
    __shared__ Norm norms[BLOCK];
    const long long first = (long long)blockIdx.x * tile, index = first + threadIdx.x;
    logits += first * classes;

    Cell cell = {};
    if (threadIdx.x < tile && index < count) cell = locate(batch, chosen[index]);
    live[threadIdx.x] = cell.live;
    norms[threadIdx.x] = {0, 1};
    __syncthreads();
    Picks picks;
    if (cell.live) picks.request(batch, cell, logits + (long long)threadIdx.x * classes);
    normalise_tile(batch, logits, classes, tile, lanes, live, norms);
    if (!cell.live) return;

    real own[EMISSIONS], picked[EMISSIONS];
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) own[e] = weights[cell.row * EMISSIONS + e];
    picks.widen_into(picked);
    const Occupancy occupancy = weigh(batch, cell, own);
    Record record = {head_of(batch, cell, occupancy.tokens, norms + threadIdx.x)};
    fill_pairs(record, batch, cell, emissions_of(batch, cell, picked, norms[threadIdx.x]), occupancy, own);
    records[index] = record;
#pragma unroll
    for (int j = 0; j < SUMMING_ROWS; ++j) narrow(real(1), bias_inputs[index * SUMMING_ROWS + j]);
}
