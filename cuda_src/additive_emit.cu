// Each cell's emissions, 0 where it has none, and the targets [batch, columns] that go with them: 0, but the
// blank's emission for a label that is the blank, and -1 for a bad utterance.
// Launch with a thread for each cell and for each target, in blocks of BLOCK.
extern "C" __global__ void __launch_bounds__(BLOCK, 1)
additive_emit(Batch batch, Sides sides, const double* sums, real* emissions, long long* targets, int columns) {
    const long long index = (long long)blockIdx.x * BLOCK + threadIdx.x;
    if (index < (long long)batch.batch * columns) {
        const int b = int(index / columns), label = labels_of(batch, b)[index % columns];
        targets[index] = batch.utterances[b].bad ? -1 : label == batch.blank ? TOKEN_EMISSIONS - 1 : LABEL;
    }
    if (index >= batch.rows) return;

    const Cell cell = locate(batch, index);
    real scores[EMISSIONS] = {};
    if (cell.live) {
        const CellLogits logits(batch, sides, cell.b, cell.t, cell.u);
        const double sum = sums[index];
        const LogNorm tokens = sum < SAFE_SUM ? normalise_tokens(batch, logits) : LogNorm{0, log(sum)};
        const LogNorm durations = normalise_durations(batch, logits);
        const int label = labels_of(batch, cell.b)[cell.u];
        if (label >= 0) scores[LABEL] = real(tokens.of(logits.token(label)));
#pragma unroll
        for (int e = LABEL + 1; e < EMISSIONS; ++e) {
            const int v = fixed_class(batch, e);
            scores[e] = real(e < TOKEN_EMISSIONS ? tokens.of(logits.token(v)) : durations.of(logits.duration(v)));
        }
    }
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) emissions[index * EMISSIONS + e] = scores[e];
}
