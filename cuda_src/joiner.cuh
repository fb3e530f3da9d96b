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

// A maximum that keeps a NaN.
DEVICE real positive_part(real x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (sizeof(real) == 4) {
        float part;
        asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(part) : "f"(float(x)));
        return part;
    }
#endif
    return x < 0 ? 0 : x;
}

DEVICE float rounded_to_bfloat16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    unsigned pair;  // The first operand becomes the high half, so with a low half of 0 the pair is already a float.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    return __uint_as_float(pair);
#else
    bfloat16 rounded;
    narrow(x, rounded);
    return widen(rounded);
#endif
}

DEVICE real activate(real x) { return ACTIVATION; }
DEVICE real slope(real x) { return SLOPE; }

// The dropout mask, which _core/joiner.py describes. `mix` is MurmurHash3's finaliser.
DEVICE unsigned mix(unsigned word) {
    word = (word ^ word >> 16) * 0x85ebca6bu;
    word = (word ^ word >> 13) * 0xc2b2ae35u;
    return word ^ word >> 16;
}

DEVICE bool drops(const HiddenLayer& joiner) { return joiner.odd_cutoff; }
DEVICE unsigned cutoff_of(const HiddenLayer& joiner, int h) { return h % 2 ? joiner.odd_cutoff : joiner.even_cutoff; }
DEVICE unsigned multiplier_of(const HiddenLayer& joiner, int h) {
    return mix(unsigned(h >> joiner.has_copies) + unsigned(HASH_START)) | 1;
}

DEVICE unsigned dropout_key(const HiddenLayer& joiner, int b, int t, int u) {
    const unsigned seeded = mix(mix(unsigned(HASH_START) + unsigned(joiner.seed)) + unsigned(joiner.seed >> 32));
    return mix(mix(mix(seeded + joiner.first_utterance + b) + t) + u);
}

DEVICE bool has_no_upstream(const HiddenLayer& joiner, int b) {
    return joiner.upstream && joiner.upstream[b * joiner.upstream_stride] == 0;
}
