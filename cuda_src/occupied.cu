// Writes the (b, t, u) and the occupancy of each listed row of the fused joiner.
// Launch with ceil(count / BLOCK) blocks of BLOCK threads.

struct Triple { long long b, t, u; };

extern "C" __global__ void __launch_bounds__(BLOCK, 1)
occupied(Batch batch, const real* weights, const long long* rows, long long count, Triple* cells, real* occupancy) {
    const long long i = (long long)blockIdx.x * BLOCK + threadIdx.x;
    if (i >= count) return;
    const Cell cell = locate(batch, rows[i]);
    real sum = 0;
#pragma unroll
    for (int e = 0; e < TOKEN_EMISSIONS; ++e) sum += weights[cell.row * EMISSIONS + e];
    cells[i] = {cell.b, cell.t, cell.u};
    occupancy[i] = sum;
}
