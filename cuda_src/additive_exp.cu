// Each side's peaks and exponentials. A warp takes a row.
// Launch with ceil(32 * batch * (frames + width) / BLOCK) blocks of BLOCK threads.
extern "C" __global__ void __launch_bounds__(BLOCK, 1) additive_exp(Batch batch, Sides sides) {
    const long long index = ((long long)blockIdx.x * BLOCK + threadIdx.x) / 32;
    if (index >= batch.batch * ((long long)batch.max_frames + batch.width)) return;  // A warp leaves whole.
    const SideRow side(batch, index);
    const bool live = side.live(batch.utterances[side.b]);
    const Stored* x = (side.in_encoder ? sides.encoder : sides.predictor) + side.row * sides.classes;
    double* out = (side.in_encoder ? sides.encoder_exp : sides.predictor_exp) + side.row * batch.tokens;

    real peak = LOWEST;
    for (int v = threadIdx.x % 32; live && v < batch.tokens; v += 32) peak = larger(peak, real(widen(x[v])));
    for (int gap = 16; gap > 0; gap /= 2) peak = larger(peak, __shfl_xor_sync(WHOLE_WARP, peak, gap));
    for (int v = threadIdx.x % 32; v < batch.tokens; v += 32) out[v] = live ? exp(double(widen(x[v])) - peak) : 0;
    if (threadIdx.x % 32 == 0) sides.peaks[index] = peak;
}
