// float16 has no room for the upstream gradient's size, so the fused joiner's backward keeps it out of the matmuls.
// The logits' gradient gets a gain that fills the type's range, and the sums in float32 get the rest afterwards:
//
//   gains[b]       multiplies utterance b's gradient of the logits;
//   *weight_scale  is a power of two that multiplies the weight, so that its product with that gradient fits too;
//   side_scales[b] then multiplies the utterance's gradients of the encoder and the predictor;
//   shares[b]      is its upstream over the largest, and weighs its rows in the layer's gradients (see weigh_rows.cu);
//   *layer_scale   then multiplies those.
//
// An utterance with no rows that matter has 0 for all three. `recalls` is null if no logits are kept.
// Launch with one block of BLOCK threads.

// A row of the gradient has elements of at most 2, and an L1 norm of at most 4.
constexpr real GAIN = 16384, LARGEST_WEIGHT = 0.5, LEAST_WEIGHT_SCALE = 1.0 / (1 << 24);

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
split_upstream(Layer layer, const real* factor, const real* upstream, long long upstream_stride, const Choice* choices,
               const Choice* recalls, int batch, int tiles, double fastemit_lambda, real* gains, real* side_scales,
               real* shares, real* layer_scale, real* weight_scale) {
    const real gain = GAIN / real(1 + fastemit_lambda), norm = sqrt(largest_squared_norm(layer, false));
    real shrink = 1;
    while (norm * shrink > LARGEST_WEIGHT && shrink > LEAST_WEIGHT_SCALE) shrink /= 2;

    const auto upstream_of = [&](int b) { return *factor * (upstream ? upstream[b * upstream_stride] : 1); };
    real largest = 0;
    for (int b = threadIdx.x; b < batch; b += BLOCK) {
        bool has_rows = false;
        for (long long tile = (long long)b * tiles; tile < (b + 1LL) * tiles && !has_rows; ++tile)
            has_rows = choices[tile].mark || (recalls && recalls[tile].mark);
        shares[b] = has_rows ? upstream_of(b) : 0;
        largest = larger(largest, fabs(shares[b]));
    }
    largest = block_maximum(largest);
    for (int b = threadIdx.x; b < batch; b += BLOCK) {
        const real own = shares[b];
        gains[b] = own == 0 ? 0 : gain;
        side_scales[b] = own / (gain * shrink);
        shares[b] = own == 0 ? 0 : own / largest;
    }
    if (threadIdx.x) return;
    *layer_scale = (upstream_stride ? largest : upstream_of(0)) / gain;  // With one upstream for all, no row is weighed.
    *weight_scale = shrink;
}
