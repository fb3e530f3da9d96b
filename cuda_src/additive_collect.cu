// Both sides' gradients. A block owns one row of one side and sums its cells in a fixed order.
//
// Each side's `product` is the matmul of additive_weigh.cu's ratios with the other side's exponentials, and is
// overwritten. Class v of it belongs to thread v % BLOCK throughout, so it needs no barrier.
// Launch with batch * (frames + width) blocks of BLOCK threads.
extern "C" __global__ void __launch_bounds__(BLOCK, 1)
additive_collect(Batch batch, Sides sides, const real* values, const LogNorm* direct, double* encoder_product,
                 double* predictor_product, Stored* d_encoder, Stored* d_predictor) {
    __shared__ real label_values[BLOCK], occupancies[BLOCK];
    __shared__ double partial_sums[BLOCK / 32];
    const SideRow side(batch, blockIdx.x);
    const Utterance utterance = batch.utterances[side.b];
    const int cells = !side.live(utterance) ? 0 : side.in_encoder ? utterance.label_count + 1 : utterance.frame_count;
    const int* labels = labels_of(batch, side.b);
    const double* exponentials = (side.in_encoder ? sides.encoder_exp : sides.predictor_exp) + side.row * batch.tokens;
    double* total = (side.in_encoder ? encoder_product : predictor_product) + side.row * batch.tokens;
    Stored* out = (side.in_encoder ? d_encoder : d_predictor) + side.row * sides.classes;
    const auto t_of = [&](int i) { return side.in_encoder ? side.position : i; };
    const auto u_of = [&](int i) { return side.in_encoder ? i : side.position; };
    const auto cell_of = [&](int i) { return ((long long)side.b * batch.max_frames + t_of(i)) * batch.width + u_of(i); };
    const auto add = [&](int v, double value) {
        if (v >= 0 && v % BLOCK == threadIdx.x) total[v] += value;
    };
    for (int v = threadIdx.x; cells && v < batch.tokens; v += BLOCK) total[v] *= exponentials[v];

    double sums[EMISSIONS] = {};
    bool used = false;
    for (int base = 0; base < cells; base += BLOCK) {
        const int count = min(BLOCK, cells - base);
        real occupancy = 0;
        __syncthreads();  // The last round may still be reading the shared values.
        if (threadIdx.x < count) {
            const real* own = values + cell_of(base + threadIdx.x) * (EMISSIONS + 1);
#pragma unroll
            for (int e = 0; e < EMISSIONS; ++e) sums[e] += own[e], used |= own[e] != 0;
            label_values[threadIdx.x] = own[LABEL];
            occupancies[threadIdx.x] = occupancy = own[EMISSIONS];
        }
        const bool any_direct = __syncthreads_or(occupancy != 0);
        for (int i = 0; side.in_encoder && i < count; ++i)
            if (label_values[i] != 0) add(labels[base + i], label_values[i]);
        for (int i = 0; any_direct && i < count; ++i) {
            if (occupancies[i] == 0) continue;
            const CellLogits logits(batch, sides, side.b, t_of(base + i), u_of(base + i));
            const LogNorm norm = direct[cell_of(base + i)];
            for (int v = threadIdx.x; v < batch.tokens; v += BLOCK)
                total[v] += occupancies[i] * exponential(real(norm.of(logits.token(v))));
        }
    }
    // Zeros are written, not multiplied, in padding and where no gradient arrives.
    if (!__syncthreads_or(used)) {
        for (int v = threadIdx.x; v < sides.classes; v += BLOCK) out[v] = Stored{};
        return;
    }
#pragma unroll
    for (int e = 0; e < EMISSIONS; ++e) {
        const double sum = block_sum(sums[e], partial_sums);
        if (e == LABEL) add(side.in_encoder ? -1 : labels[side.position], sum);
        else if (e < TOKEN_EMISSIONS) add(fixed_class(batch, e), sum);
        else if (threadIdx.x == 0) narrow(real(sum), out[fixed_class(batch, e)]);
    }
    for (int v = threadIdx.x; v < batch.tokens; v += BLOCK) narrow(real(total[v]), out[v]);
}
