// Takes Viterbi's alpha from level `first`, in `before`, through `levels` more, into `after`. Both are [batch, width].
//
// A block takes a tile of nodes, with a thread for each. It also sweeps the WIDEST_STEP * levels nodes before its own,
// from which a path could enter them, so that no block needs anything from another.
// Launch with batch * tiles blocks, where tiles = ceil(width / (threads - WIDEST_STEP * levels)), of up to
// SWEEP_THREADS threads.

extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, 1)
frame_sweep(Batch batch, FrameLogits frames, const double* before, double* after, int first, int levels, int tiles) {
    __shared__ double ring[2][WIDEST_STEP + SWEEP_THREADS];
    const int b = blockIdx.x / tiles, borrowed = WIDEST_STEP * levels;
    const int u = int(blockIdx.x % tiles) * (int(blockDim.x) - borrowed) - borrowed + int(threadIdx.x);
    const Utterance utterance = batch.utterances[b];
    if (first + levels >= levels_of(utterance)) return;  // Its walk back starts from an earlier level.

    const Node node(batch, frames, b, utterance, u);
    const int place = WIDEST_STEP + threadIdx.x;
    double alpha = u >= 0 && u < batch.width ? alpha_in(before, batch, b, u) : -infinity();
    if (threadIdx.x < WIDEST_STEP) ring[0][threadIdx.x] = ring[1][threadIdx.x] = -infinity();
    for (int step = 0; step < levels; ++step) {
        ring[step % 2][place] = alpha;
        __syncthreads();  // Other threads read it. The next step writes the other half of the ring.
        alpha = node.enter(batch, frames, b, utterance, first + step, &ring[step % 2][place], 0).alpha;
    }
    if (threadIdx.x >= borrowed && u < batch.width) after[(long long)b * batch.width + u] = alpha;
}
