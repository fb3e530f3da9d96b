// Marks the fused joiner's rows by their weights, and tallies each tile: see _core/ledger.py. With no weights, every
// live row becomes unscored and unsure.
// Launch with a block of BLOCK threads for each tile: batch * tiles.

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
survey(Batch batch, const real* weights, unsigned char* marks, double* tally, double threshold, int tiles) {
    __shared__ double partial_sums[BLOCK / 32];
    const int b = blockIdx.x / tiles;
    const long long per_utterance = (long long)batch.max_frames * batch.span;
    const long long first = (long long)(blockIdx.x % tiles) * TILE;
    const Utterance utterance = batch.utterances[b];
    const bool trusted = weights && fabs(log_z(batch, b, utterance)) < LARGEST_LOSS;

    double sums[4] = {};
    for (long long i = first + threadIdx.x; i < min(first + TILE, per_utterance); i += BLOCK) {
        const long long row = b * per_utterance + i;
        int mark = 0;
        real occupancy = 0;
        if (locate(batch, row).live) {
            mark = !weights ? UNSCORED | UNSURE : utterance.bad ? 0 : marks[row] & (UNSCORED | UNSURE);
#pragma unroll
            for (int e = 0; weights && e < TOKEN_EMISSIONS; ++e)
                occupancy += weights[row * EMISSIONS + e] * (e == LABEL ? real(1 + batch.fastemit_lambda) : 1);
        }
        if (!(occupancy <= real(threshold))) mark |= MATTERS, ++sums[TALLY_MATTERS];
        if (mark & UNSCORED) {
            ++sums[TALLY_UNSCORED];
            sums[TALLY_DOUBT] += trusted && !(mark & UNSURE) ? occupancy : real(infinity());
            if (occupancy > real(PICK_ABOVE)) mark |= PICKED, ++sums[TALLY_PICKED];
        }
        marks[row] = mark;
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const double total = block_sum(sums[k], partial_sums);
        if (threadIdx.x == 0) tally[4LL * blockIdx.x + k] = total;
    }
    // The ledger ends on a 16-byte boundary. Reruns must give the same bytes there too.
    unsigned char* end = marks + batch.rows;
    if (blockIdx.x == 0 && threadIdx.x < (0 - (unsigned long long)end) % 16) end[threadIdx.x] = 0;
}
