// What a kernel's library and the scheduler know of each other.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

// Only one thread runs at a time, so these are plain globals that the scheduler sets on every switch.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

using Word = unsigned long long;

constexpr int kWarpSize = 32;

extern int lane;  // of the running thread
extern void* dynamic_shared;

// Waits for the whole block. Returns whether any thread passed true.
bool block_barrier(bool predicate, int line);

// Waits for the lanes of `mask`. Returns the `value` that `source_lane` passed.
Word warp_exchange(unsigned mask, Word value, int source_lane, int line);

// Waits for the lanes of `mask`. Returns a bit for each one that passed true.
unsigned warp_ballot(unsigned mask, bool predicate, int line);

}  // namespace simt
