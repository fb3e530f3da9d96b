// The fused joiner's hidden layer: dropout(activation(encoder[b, t] + predictor[b, u])).
// Python defines ACTIVATION and SLOPE, as expressions of x. A cell is numbered (b * frames + t) * width + u.

DEVICE float hyperbolic_tangent(float x) {
    // For a half type, an error of 2e-7 near zero is far below the rounding that follows.
    return sizeof(Stored) == 2 ? 1 - __fdividef(2, exponential(2 * x) + 1) : tanhf(x);
}
DEVICE double hyperbolic_tangent(double x) { return tanh(x); }

DEVICE real square(real x) { return x * x; }
DEVICE real spread(real share) { return share * (1 - share); }
DEVICE real sigmoid(real x) { return 1 / (1 + exponential(-x)); }
DEVICE real normal_cdf(real x) { return (1 + erf(x * real(0.7071067811865476))) / 2; }
DEVICE real mish_gate(real x) {  // tanh(softplus(x))
    const real grown = exponential(smaller(x, real(20)));
    return grown * (grown + 2) / (grown * (grown + 2) + 2);
}

DEVICE real activate(real x) { return ACTIVATION; }
DEVICE real slope(real x) { return SLOPE; }

// MurmurHash3's finaliser. _numpy/joiner.py makes the same mask.
DEVICE unsigned mix(unsigned word) {
    word = (word ^ word >> 16) * 0x85ebca6bu;
    word = (word ^ word >> 13) * 0xc2b2ae35u;
    return word ^ word >> 16;
}

DEVICE unsigned dropout_key(const Joiner& joiner, int b, int t, int u) {
    const unsigned seeded = mix(mix(0x9e3779b9u + unsigned(joiner.seed)) + unsigned(joiner.seed >> 32));
    return mix(mix(mix(seeded + b) + t) + u);
}

DEVICE real dropout_factor(const Joiner& joiner, unsigned key, int h) {
    return mix(key ^ h * 0x9e3779b9u) >= joiner.cutoff ? real(joiner.keep_scale) : 0;
}

DEVICE bool is_dropped(const Joiner& joiner, int b) {
    return joiner.upstream && joiner.upstream[b * joiner.upstream_stride] == 0;
}
