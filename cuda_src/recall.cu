// Copies kept logits into a chunk of backward: logits[i] = kept_logits[slot], wherever chosen[i] == kept_rows[slot].
// `chosen` is ascending, and a row is `words` 4-byte words long. Launch with a block of BLOCK threads for each slot.

struct alignas(16) FourWords { unsigned words[4]; };

template <class Item>
DEVICE void copy(const unsigned* __restrict__ source, unsigned* __restrict__ target, int count) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += BLOCK)
        reinterpret_cast<Item*>(target)[i] = reinterpret_cast<const Item*>(source)[i];
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
recall(const long long* kept_rows, const unsigned* kept_logits, const long long* chosen, long long count,
       unsigned* logits, int words) {
    const long long row = kept_rows[blockIdx.x];
    if (row < chosen[0] || row > chosen[count - 1]) return;
    long long low = 0, high = count - 1;
    while (low < high) {
        const long long middle = (low + high) / 2;
        if (chosen[middle] < row) low = middle + 1;
        else high = middle;
    }
    if (chosen[low] != row) return;

    const unsigned* source = kept_logits + (long long)blockIdx.x * words;
    unsigned* target = logits + low * words;
    const bool aligned = words % 4 == 0 && ((unsigned long long)source | (unsigned long long)target) % 16 == 0;
    if (aligned) copy<FourWords>(source, target, words / 4);
    else copy<unsigned>(source, target, words);
}
