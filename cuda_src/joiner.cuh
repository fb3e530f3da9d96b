// The fused joiner's hidden layer: dropout(activation(encoder[b, t] + predictor[b, u])).
// Python defines ACTIVATION. A cell is numbered (b * frames + t) * width + u.

DEVICE float hyperbolic_tangent(float x) {
    // For a half type, an error of 2e-7 near zero is far below the rounding that follows.
    return sizeof(Stored) == 2 ? 1 - __fdividef(2, exponential(2 * x) + 1) : tanhf(x);
}
DEVICE double hyperbolic_tangent(double x) { return tanh(x); }

DEVICE real activate(real x) {
    if (ACTIVATION == TANH) return hyperbolic_tangent(x);
    if (ACTIVATION == RELU) return x < 0 ? 0 : x;  // Keeps a NaN.
    if (ACTIVATION == SIGMOID) return 1 / (1 + exponential(-x));
    return x;
}

DEVICE real slope(real x) {
    const real y = activate(x);
    if (ACTIVATION == TANH) return 1 - y * y;
    if (ACTIVATION == RELU) return y > 0;
    if (ACTIVATION == SIGMOID) return y * (1 - y);
    return 1;
}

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
