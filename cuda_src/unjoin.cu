// The gradient of join.cu, added to the totals of the encoder and the predictor; either may be null.
//
// A block owns one row of one total, finds the cells that used it, and sums them in ascending order, so there
// are no atomics and reruns are bit-identical.
// Launch with batch * (width + frames) blocks of BLOCK threads. The predictor's rows come first, since
// they have the most cells.

constexpr int UNITS = 2;      // Hidden units that a thread sums at once.
constexpr int IN_FLIGHT = 4;  // Cells that it requests before it uses the first.

struct Found { int index, other; unsigned key; };  // `other` is the cell's t or u, whichever the block runs over.

DEVICE int index_of(const Joiner& joiner, long long cell) {
    int low = 0, high = joiner.count - 1;
    if (cell < joiner.cells[low] || cell > joiner.cells[high]) return -1;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (joiner.cells[middle] < cell) low = middle + 1;
        else high = middle;
    }
    return joiner.cells[low] == cell ? low : -1;
}

// Lists the threads' finds in thread order and returns their number. Every thread must call it.
DEVICE int compact(Found own, Found* list, int* per_warp) {
    const Rank rank = block_rank(own.index >= 0, per_warp);
    if (own.index >= 0) list[rank.before] = own;
    __syncthreads();
    return rank.total;
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)
unjoin(Joiner joiner, const Stored* __restrict__ d_hidden, real* d_encoder, real* d_predictor) {
    __shared__ Found list[BLOCK];
    __shared__ int per_warp[BLOCK / 32];
    const long long predictor_rows = (long long)joiner.batch * joiner.width;
    const bool for_predictor = blockIdx.x < predictor_rows;
    const long long row = for_predictor ? blockIdx.x : blockIdx.x - predictor_rows;
    const int own_axis = for_predictor ? joiner.width : joiner.max_frames;
    const int other_axis = for_predictor ? joiner.max_frames : joiner.width;
    const int b = int(row / own_axis), position = int(row % own_axis);
    const long long per_utterance = (long long)joiner.max_frames * joiner.width, first_cell = b * per_utterance;
    real* total = for_predictor ? d_predictor : d_encoder;
    if (!total || joiner.cells[0] >= first_cell + per_utterance || joiner.cells[joiner.count - 1] < first_cell) return;
    if (is_dropped(joiner, b)) return;
    total += row * joiner.size;
    const Stored* own = (for_predictor ? joiner.predictor : joiner.encoder) + row * joiner.size;
    const Stored* others = for_predictor ? joiner.encoder : joiner.predictor;
    others += (long long)b * other_axis * joiner.size;

    for (int base = 0; base < other_axis; base += BLOCK) {
        const int other = base + threadIdx.x;
        const int t = for_predictor ? other : position, u = for_predictor ? position : other;
        const int index = other < other_axis ? index_of(joiner, first_cell + (long long)t * joiner.width + u) : -1;
        const int found = compact({index, other, dropout_key(joiner, b, t, u)}, list, per_warp);

        for (int first = threadIdx.x; found && first < joiner.size; first += UNITS * BLOCK) {
            int units[UNITS];  // Past the end, the first unit is summed again and not stored.
            real inputs[UNITS], sums[UNITS] = {};
#pragma unroll
            for (int j = 0; j < UNITS; ++j) {
                units[j] = first + j * BLOCK < joiner.size ? first + j * BLOCK : first;
                inputs[j] = widen(own[units[j]]);
            }
#pragma unroll IN_FLIGHT
            for (int i = 0; i < found; ++i) {
                const Found cell = list[i];
#pragma unroll
                for (int j = 0; j < UNITS; ++j) {
                    real term = widen(d_hidden[(long long)cell.index * joiner.size + units[j]]);
                    term *= slope(inputs[j] + widen(others[(long long)cell.other * joiner.size + units[j]]));
                    sums[j] += joiner.cutoff ? term * dropout_factor(joiner, cell.key, units[j]) : term;
                }
            }
#pragma unroll
            for (int j = 0; j < UNITS; ++j)
                if (first + j * BLOCK < joiner.size) total[units[j]] += sums[j];
        }
    }
}
