// The additive joiner, logits[b, t, u] = encoder[b, t] + predictor[b, u]. The caller's library multiplies the
// two sides' exponentials, which gives every cell's softmax sum; these kernels do the rest.
//
// A cell's emissions are stored as: the label, the big blanks and the blank in class order, the durations.
// `real` is their type, which may be wider than the two sides'.

// One of the batch * (frames + width) rows of the two sides.
struct SideRow {
    bool in_encoder;
    long long row;  // Within its side.
    int b, position;

    DEVICE SideRow(const Batch& batch, long long index) {
        const long long encoder_rows = (long long)batch.batch * batch.max_frames;
        in_encoder = index < encoder_rows;
        row = in_encoder ? index : index - encoder_rows;
        const int length = in_encoder ? batch.max_frames : batch.width;
        b = int(row / length), position = int(row % length);
    }
    DEVICE bool live(const Utterance& utterance) const {
        return in_encoder ? position < utterance.frame_count : position <= utterance.label_count;
    }
};

// A cell's logits, less both rows' peaks. The durations have a softmax of their own, and so their own peaks.
struct CellLogits {
    const Stored *encoder, *predictor;
    double encoder_peak, predictor_peak;
    real encoder_top = LOWEST, predictor_top = LOWEST;  // Of the durations.

    DEVICE CellLogits(const Batch& batch, const Sides& sides, int b, int t, int u) {
        const long long frame = (long long)b * batch.max_frames + t, position = (long long)b * batch.width + u;
        encoder = sides.encoder + frame * sides.classes, predictor = sides.predictor + position * sides.classes;
        encoder_peak = sides.peaks[frame];
        predictor_peak = sides.peaks[(long long)batch.batch * batch.max_frames + position];
#pragma unroll 1
        for (int v = batch.tokens; v < batch.tokens + DURATIONS; ++v) {
            encoder_top = larger(encoder_top, real(widen(encoder[v])));
            predictor_top = larger(predictor_top, real(widen(predictor[v])));
        }
    }
    DEVICE double token(int v) const {
        return (widen(encoder[v]) - encoder_peak) + (widen(predictor[v]) - predictor_peak);
    }
    DEVICE double duration(int v) const {
        return (widen(encoder[v]) - double(encoder_top)) + (widen(predictor[v]) - double(predictor_top));
    }
};

// A softmax's normaliser in two parts, since beside a huge peak the log-sum would vanish.
struct LogNorm {
    double peak, log_sum;
    DEVICE double of(double logit) const { return (logit - peak) - log_sum; }
};

template <class Logit>
DEVICE LogNorm normalise(int first, int stop, Logit logit) {
    double peak = -1.7976931348623157e308, sum = 0;
#pragma unroll 1
    for (int v = first; v < stop; ++v) peak = larger(peak, logit(v));
#pragma unroll 1
    for (int v = first; v < stop; ++v) sum += exponential(real(logit(v) - peak));
    return {peak, sum == 0 ? 0 : log(sum)};  // A cell of -inf stays at -inf.
}

DEVICE LogNorm normalise_tokens(const Batch& batch, const CellLogits& logits) {
    return normalise(0, batch.tokens, [&](int v) { return logits.token(v); });
}

DEVICE LogNorm normalise_durations(const Batch& batch, const CellLogits& logits) {
    return normalise(batch.tokens, batch.tokens + DURATIONS, [&](int v) { return logits.duration(v); });
}

// The class of an emission other than the label.
DEVICE int fixed_class(const Batch& batch, int e) {
    return e < TOKEN_EMISSIONS ? batch.blank - (TOKEN_EMISSIONS - 1 - e) : batch.tokens + e - TOKEN_EMISSIONS;
}
