// float16 has no room for the upstream gradient's size, so the fused joiner's backward keeps it out of the matmuls.
// The logits' gradient gets a gain that fills the type's range, and the sums in float32 get the rest afterwards:
//
//   gains[b]   multiplies utterance b's gradient of the logits;
//   rests[b]   then multiplies its gradients of the encoder and the predictor;
//   shares[b]  is its upstream over the largest, and weighs its rows in the layer's gradients (see weigh_rows.cu);
//   *layer_rest then multiplies those.
//
// An utterance with no rows that matter has 0 for all three. Launch with one block of BLOCK threads.

// A row of the gradient has an L1 norm of at most 4, so its product with the weight stays below half the largest float16.
constexpr real GAIN = 8192;

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
split_upstream(Layer layer, const real* factor, const real* upstream, long long upstream_stride, const Choice* choices,
               int batch, int tiles, double fastemit_lambda, real* gains, real* rests, real* shares, real* layer_rest) {
    const real gain = GAIN / (real(1 + fastemit_lambda) * sqrt(largest_squared_norm(layer)));
    const auto upstream_of = [&](int b) { return *factor * (upstream ? upstream[b * upstream_stride] : 1); };
    real largest = 0;
    for (int b = threadIdx.x; b < batch; b += BLOCK) {
        bool has_rows = false;
        for (int tile = 0; tile < tiles && !has_rows; ++tile) has_rows = choices[(long long)b * tiles + tile].mark;
        shares[b] = has_rows ? upstream_of(b) : 0;
        largest = larger(largest, fabs(shares[b]));
    }
    largest = block_maximum(largest);
    for (int b = threadIdx.x; b < batch; b += BLOCK) {
        const real own = shares[b];
        gains[b] = own == 0 ? 0 : gain;
        rests[b] = own == 0 ? 0 : own / gain;
        shares[b] = own == 0 ? 0 : own / largest;
    }
    if (threadIdx.x) return;
    const real reference = upstream_stride ? largest : upstream_of(0);  // With one upstream for all, no row is weighed.
    *layer_rest = reference == 0 ? 0 : reference / gain;
}
