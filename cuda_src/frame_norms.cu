// Gives each live frame its softmax normaliser, and marks an utterance bad if a score that an arc uses is NaN or +inf.
// Launch with a warp for each of the batch * max_frames rows, in blocks of BLOCK threads.

extern "C" __global__ void __launch_bounds__(BLOCK, 1) frame_norms(Batch batch, FrameLogits frames) {
    const long long row = ((long long)blockIdx.x * BLOCK + threadIdx.x) / 32;
    if (row >= batch.rows) return;  // A warp leaves whole, here and below.
    const int b = int(row / batch.max_frames), lane = threadIdx.x % 32;
    if (row % batch.max_frames >= batch.utterances[b].frame_count) return;

    const Stored* x = frames.logits + row * frames.classes;
    Norm norm = {0, 1};
    bool bad = false;
    if (batch.from_log_probs) {
        const int labels = batch.utterances[b].label_count;
        for (int u = lane; u <= labels; u += 32)
            bad |= !(widen(x[u < labels ? labels_of(batch, b)[u] : batch.blank]) < infinity());
    } else {
        norm = combine(reduce_share(x, batch.tokens, lane, 32), 32);
        bad = norm.sum != norm.sum;
    }
    if (bad) batch.utterances[b].bad = 1;
    if (lane == 0) frames.norms[row] = {norm.peak, logarithm(norm.sum)};
}
