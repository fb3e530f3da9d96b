// Lists, in order, the rows that have their tile's chosen mark, and their cells. `cells` may be `rows` without a band.
// Unless it lists rows that matter, it counts them as scored. The first `slots` of them are then marked as kept, and
// `kept_rows` gets their numbers in the whole batch, of which this one may be a group from `first_row` on.
// Launch as mark.cu.

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
list_rows(Batch batch, unsigned char* marks, const Choice* choices, long long* rows, long long* cells,
          long long* kept_rows, long long slots, long long first_row, int tiles) {
    __shared__ int per_warp[BLOCK / 32];
    const Choice choice = choices[blockIdx.x];
    if (!choice.mark) return;
    const long long per_utterance = (long long)batch.max_frames * batch.span;
    const long long first = (long long)(blockIdx.x % tiles) * TILE;
    long long start = choice.start;
    for (int base = 0; base < TILE; base += BLOCK) {
        const long long i = first + base + threadIdx.x, row = blockIdx.x / tiles * per_utterance + i;
        const bool chosen = i < per_utterance && (marks[row] & choice.mark);
        const Rank rank = block_rank(chosen, per_warp);
        if (chosen) {
            const long long place = start + rank.before;
            rows[place] = row;
            if (choice.mark & (UNSCORED | PICKED)) marks[row] = place < slots ? KEPT : 0;
            if (place < slots) kept_rows[place] = first_row + row;
            if (batch.band_starts) {
                const Cell cell = locate(batch, row);
                cells[place] = ((long long)cell.b * batch.max_frames + cell.t) * batch.width + cell.u;
            }
        }
        start += rank.total;
    }
}
