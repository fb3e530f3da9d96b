// Marks the fused joiner's rows by their weights, as _core/ledger.py describes, and writes each tile's `Counts`. With
// no weights, every live row becomes unscored and unsure.
// Launch with a block of BLOCK threads for each tile: batch * tiles.

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
mark(Batch batch, const real* weights, unsigned char* marks, Counts* counts, double threshold, double pick_above,
     int tiles) {
    __shared__ double partial_sums[BLOCK / 32];
    const int b = blockIdx.x / tiles;
    const long long per_utterance = (long long)batch.max_frames * batch.span;
    const long long first = (long long)(blockIdx.x % tiles) * TILE;
    const Utterance utterance = batch.utterances[b];
    const bool trusted = weights && fabs(log_z(batch, b, utterance)) < LARGEST_LOSS;

    Counts own = {};
    for (long long i = first + threadIdx.x; i < min(first + TILE, per_utterance); i += BLOCK) {
        const long long row = b * per_utterance + i;
        int bits = 0;
        real occupancy = 0;
        if (locate(batch, row).live) {
            bits = !weights ? UNSCORED | UNSURE : utterance.bad ? 0 : marks[row] & (UNSCORED | UNSURE | KEPT);
#pragma unroll
            for (int e = 0; weights && e < TOKEN_EMISSIONS; ++e)
                occupancy += weights[row * EMISSIONS + e] * (e == LABEL ? real(1 + batch.fastemit_lambda) : 1);
        }
        if (!(occupancy <= real(threshold))) {
            if (bits & KEPT) bits |= RECALLED, ++own.recalled;
            else bits |= MATTERS, ++own.matters;
        }
        if (bits & UNSCORED) {
            ++own.unscored;
            own.unscored_occupancy += trusted && !(bits & UNSURE) ? occupancy : real(infinity());
            if (occupancy > real(pick_above)) bits |= PICKED, ++own.picked;
        }
        marks[row] = bits;
    }
    Counts total;
    total.unscored = block_sum(own.unscored, partial_sums);
    total.picked = block_sum(own.picked, partial_sums);
    total.matters = block_sum(own.matters, partial_sums);
    total.recalled = block_sum(own.recalled, partial_sums);
    total.unscored_occupancy = block_sum(own.unscored_occupancy, partial_sums);
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
    // The ledger ends on a 16-byte boundary. Reruns must give the same bytes there too.
    unsigned char* end = marks + batch.rows;
    if (blockIdx.x == 0 && threadIdx.x < (0 - (unsigned long long)end) % 16) end[threadIdx.x] = 0;
}
