// Copies the caller's integers, of any type and strides, into the batch, and brings them into range, so that
// no later kernel can leave its buffers. An utterance with a value out of range is marked bad. `flag`, unless
// it is null, is raised for that and for a label that is the blank: whatever the host's checks would report.
// `normalised` says whether a cell's scores are log-probabilities.
// Launch with grid = (batch, any) and BLOCK threads; the second axis only shares out the filling of a band.

DEVICE long long at(const Integers& array, int row, int column = 0) {
    const long long index = row * array.row_stride + column * array.column_stride;
    switch (array.size) {
        case -4: return ((const int*)array.address)[index];
        case -2: return ((const short*)array.address)[index];
        case -1: return ((const signed char*)array.address)[index];
        case 1: return ((const unsigned char*)array.address)[index];
        case 2: return ((const unsigned short*)array.address)[index];
        case 4: return ((const unsigned*)array.address)[index];
        default: return ((const long long*)array.address)[index];  // A uint64 past 2^63 is negative: out of range still.
    }
}

// CTC's class 0 is the blank, and class k is label k - 1. next_same[k] is the next k with the same column,
// or 0 if there is none; it is complemented where an earlier k has that column too.
DEVICE void link_equal_labels(const Batch& batch, int b, int labels) {
    const int* label = labels_of(batch, b);
    for (int k = threadIdx.x; k <= labels; k += BLOCK) {
        const int column = k ? label[k - 1] : batch.blank;
        bool seen = k && column == batch.blank;
        int next = 0;
        for (int other = labels; other > 0; --other) {
            if (label[other - 1] != column) continue;
            if (other > k) next = other;
            seen |= other < k;
        }
        next_same_of(batch, b)[k] = seen ? ~next : next;
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK)
prepare(Batch batch, Transcripts given, int columns, int normalised, int* flag) {
    __shared__ long long partial_sums[BLOCK / 32];
    const int b = blockIdx.x;

    if (batch.band_starts) {  // No row will score the cells outside the band.
        Emissions forbidden;
#pragma unroll
        for (int e = 0; e < EMISSIONS; ++e) forbidden.of[e] = -infinity();
        for (long long i = blockIdx.y * BLOCK + threadIdx.x; i < batch.slots; i += gridDim.y * BLOCK)
            batch.emissions[b * batch.slots + i] = forbidden;
    }
    if (blockIdx.y) return;

    const int most = min(batch.max_labels, columns);
    const long long given_frames = at(given.logit_lengths, b), given_labels = at(given.target_lengths, b);
    bool bad = given_frames < 0 || given_frames > batch.max_frames || given_labels < 0 || given_labels > most;
    const int frames = bad ? batch.max_frames : int(given_frames), labels = bad ? most : int(given_labels);

    bool blank_label = false;
    for (int u = threadIdx.x; u <= batch.max_labels; u += BLOCK) {
        long long label = u < labels ? at(given.targets, b, u) : -1;
        const bool big_blank = label < batch.blank && label >= batch.blank - BIG_BLANKS;
        blank_label |= label == batch.blank;
        if (u < labels && (label < 0 || label >= batch.tokens || big_blank)) bad = true, label = 0;
        labels_of(batch, b)[u] = int(label);
    }
    for (int t = threadIdx.x; batch.band_starts && t < batch.max_frames; t += BLOCK) {
        long long start = t < frames ? at(given.band_starts, b, t) : 0;
        if (start < 0 || start > batch.max_labels) bad = true, start = 0;
        batch.band_starts[(long long)b * batch.max_frames + t] = int(start);
    }
    if (batch.first_rows) {  // The host has checked the lengths of packed rows.
        long long rows = 0;
        for (int earlier = threadIdx.x; earlier < b; earlier += BLOCK)
            rows += at(given.logit_lengths, earlier) * (at(given.target_lengths, earlier) + 1);
        rows = block_sum(rows, partial_sums);
        if (threadIdx.x == 0) batch.first_rows[b] = rows;
    }
    const int any_bad = __syncthreads_or(bad);  // Also makes the labels visible to the whole block.
    const int any_blank = __syncthreads_or(blank_label);  // Such a label counts the blank's probability twice.
    const bool is_probability = normalised && !any_blank && (batch.delay_penalty == 0 || labels == 0);
    if (threadIdx.x == 0) batch.utterances[b] = {frames, labels, any_bad != 0, is_probability};
    if (threadIdx.x == 0 && (any_bad || any_blank) && flag) *flag = 1;
    if (CTC && batch.next_same) link_equal_labels(batch, b, labels);
}
