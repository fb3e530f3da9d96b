// Runs a grid, one block at a time. A thread runs until it has to wait or has finished, and then hands over
// to a ready thread picked at random. Not reentrant: kernel.py holds a lock.
#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include <initializer_list>
#include <numeric>

#include "faults.h"
#include "fiber.h"
#include "runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" void* __tls_get_addr(size_t module_and_offset[2]);

namespace simt {

int lane;
void* dynamic_shared;

using KernelEntry = void (*)(void** arguments);

// Mirrored by `_Report` in kernel.py.
struct Report {
  const char* reason;  // null if all went well
  size_t instruction;  // as an offset into the kernel's library, or 0
  int line;            // or 0
  bool started;        // whether `block` and `thread` mean anything
  dim3 block, thread;
};

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;
constexpr size_t kSharedAlignment = 16;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned char kPoison = 0xff;  // NaN in every float type, and -1 in every integer type

enum class State { kReady, kAtBarrier, kInWarpOperation, kFinished };

struct Thread {
  void* stack_pointer;
  dim3 index;
  State state;
  int line;  // where it waits
  unsigned mask;
  int source_lane;  // or kBallot
  Word sent, received;
};
constexpr int kBallot = -1;

struct Region {
  unsigned char* start;
  size_t bytes;
};

// These outlive a launch.
char* stack_tops[kMaxThreads];
char* shared_end;

// The launch in progress.
KernelEntry kernel;
void** arguments;
Report* report;
Word random_state;
void* host_stack_pointer;
Region static_region, dynamic_region;
int thread_count;

// The block in progress.
Thread threads[kMaxThreads];
int running;
int ready[kMaxThreads];
int ready_count;
unsigned waiting_lanes[kMaxThreads / kWarpSize];
int threads_at_barrier;
bool barrier_votes, barrier_result;

unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;  // Knuth's MMIX generator
  return (random_state >> 32) * limit >> 32;
}

dim3 unflatten(Word index, dim3 extent) {
  const Word row = index / extent.x;
  return {unsigned(index % extent.x), unsigned(row % extent.y), unsigned(row / extent.y)};
}

void record_fault(const char* reason, int thread, int line) {
  *report = {reason, 0, line, true, blockIdx, threads[thread].index};
}

void make_ready(int thread) {
  threads[thread].state = State::kReady;
  ready[ready_count++] = thread;
}

// Suspends the caller in favour of a ready thread, or of the host if there is none.
void run_next(void** caller) {
  if (ready_count == 0) return switch_fiber(caller, host_stack_pointer);
  const int choice = random_below(ready_count);
  running = ready[choice];
  ready[choice] = ready[--ready_count];
  threadIdx = threads[running].index;
  lane = running % kWarpSize;
  void** next = &threads[running].stack_pointer;
  if (next != caller) switch_fiber(caller, *next);
}

void thread_main() {
  kernel(arguments);
  threads[running].state = State::kFinished;
  run_next(&threads[running].stack_pointer);
}

// Completes the running thread's warp operation if every lane of its mask has reached that same operation.
void try_warp_operation() {
  const Thread& self = threads[running];
  const int warp = running / kWarpSize;
  if ((waiting_lanes[warp] & self.mask) != self.mask) return;

  Thread* lanes = &threads[warp * kWarpSize];
  unsigned ballot = 0;
  for (unsigned rest = self.mask; rest; rest &= rest - 1) {
    const int member = __builtin_ctz(rest);
    if (lanes[member].line != self.line || lanes[member].mask != self.mask) return;
    ballot |= unsigned(lanes[member].sent != 0) << member;
  }
  for (unsigned rest = self.mask; rest; rest &= rest - 1) {
    const int member = __builtin_ctz(rest);
    const int source = lanes[member].source_lane;
    if (source == kBallot) {
      lanes[member].received = ballot;
    } else {
      // Reading a lane outside the mask is legal, but the value is undefined: poison it.
      lanes[member].received = self.mask >> source & 1 ? lanes[source].sent : ~Word(0);
    }
    make_ready(warp * kWarpSize + member);
  }
  waiting_lanes[warp] &= ~self.mask;
}

// No thread can run, so any that has not finished would wait for ever. A stuck warp operation is reported
// first, since it also keeps its lanes from the next barrier.
void check_all_finished() {
  for (State stuck : {State::kInWarpOperation, State::kAtBarrier}) {
    for (int thread = 0; thread < thread_count; ++thread) {
      if (threads[thread].state != stuck) continue;
      const char* reason = stuck == State::kAtBarrier ? "barrier that part of the block never reaches"
                                                      : "shuffle or vote that part of its mask never reaches";
      return record_fault(reason, thread, threads[thread].line);
    }
  }
}

// Alignment can leave a few bytes between dynamic shared memory and its guard page.
void check_shared_slack() {
  const void* guard = shared_end;
  for (const unsigned char* byte = dynamic_region.start + dynamic_region.bytes; byte != guard; ++byte) {
    if (*byte != kPoison) report->reason = "write past the end of dynamic shared memory";
  }
}

void run_block() {
  if (static_region.start) memset(static_region.start, kPoison, static_region.bytes);
  memset(dynamic_region.start, kPoison, shared_end - static_cast<char*>(dynamic_shared));
  memset(waiting_lanes, 0, sizeof waiting_lanes);
  ready_count = threads_at_barrier = 0;
  barrier_votes = false;
  for (int thread = 0; thread < thread_count; ++thread) {
    threads[thread].stack_pointer = new_fiber(stack_tops[thread], thread_main);
    make_ready(thread);
  }
  run_next(&host_stack_pointer);
  if (!report->reason) check_all_finished();
  if (!report->reason) check_shared_slack();
}

// A stride that is coprime to the number of blocks visits each once, with no table the size of the grid.
void run_grid(unsigned first_x, unsigned count_x) {
  const Word count = Word(count_x) * gridDim.y * gridDim.z;
  Word block = random_below(~0u) % count;
  Word stride = random_below(~0u) % count;
  while (std::gcd(stride, count) != 1) ++stride;
  for (Word done = 0; done < count && !report->reason; ++done) {
    blockIdx = unflatten(block, {count_x, gridDim.y, gridDim.z});
    blockIdx.x += first_x;
    run_block();
    block = (block + stride) % count;
  }
}

void* kernel_library_base() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(kernel), &library);
  return library.dli_fbase;
}

// Finds the calling thread's copy of the kernel's TLS segment: see `__shared__` in cuda.h.
void find_static_shared() {
  static_region = {};
  const auto visit = [](dl_phdr_info* library, size_t, void* base) {
    if (reinterpret_cast<void*>(library->dlpi_addr) != base) return 0;
    for (int index = 0; index < library->dlpi_phnum; ++index) {
      const auto& segment = library->dlpi_phdr[index];
      if (segment.p_type != PT_TLS) continue;
      size_t first_byte[2] = {library->dlpi_tls_modid, 0};
      static_region = {static_cast<unsigned char*>(__tls_get_addr(first_byte)), segment.p_memsz};
    }
    return 1;
  };
  dl_iterate_phdr(visit, kernel_library_base());
}

// Returns why the launch cannot go ahead, or null.
const char* prepare_launch(size_t dynamic_bytes) {
  find_static_shared();
  if (static_region.bytes + dynamic_bytes > kMaxSharedBytes) {
    return "illegal launch: more than 48 KB of static and dynamic shared memory";
  }
  if (!shared_end && !(shared_end = map_between_guards(kMaxSharedBytes))) return "out of host memory";
  dynamic_shared = shared_end - (dynamic_bytes + kSharedAlignment - 1) / kSharedAlignment * kSharedAlignment;
  dynamic_region = {static_cast<unsigned char*>(dynamic_shared), dynamic_bytes};

  thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (int thread = 0; thread < thread_count; ++thread) {
    threads[thread].index = unflatten(thread, blockDim);
    if (stack_tops[thread]) continue;
    char* end = map_between_guards(kStackBytes);
    if (!end) return "out of host memory";
    // Stacks that all began at the same offset in a page would compete for the same few cache sets.
    stack_tops[thread] = end - thread % 64 * 64;
  }
  return nullptr;
}

Word wait_for_warp(unsigned mask, Word value, int source_lane, int line) {
  if (!(mask >> lane & 1)) fail("shuffle or vote by a lane that is not in its mask", line);
  Thread& self = threads[running];
  self.state = State::kInWarpOperation;
  self.line = line;
  self.mask = mask;
  self.source_lane = source_lane;
  self.sent = value;
  waiting_lanes[running / kWarpSize] |= 1u << lane;
  try_warp_operation();
  run_next(&self.stack_pointer);
  return self.received;
}

}  // namespace

void fail(const char* reason, int line, void* instruction) {
  record_fault(reason, running, line);
  Dl_info library;
  if (instruction && dladdr(instruction, &library) && library.dli_fbase == kernel_library_base()) {
    report->instruction = static_cast<char*>(instruction) - static_cast<char*>(library.dli_fbase);
  }
  switch_fiber(&threads[running].stack_pointer, host_stack_pointer);
  __builtin_unreachable();
}

bool block_barrier(bool predicate, int line) {
  Thread& self = threads[running];
  self.state = State::kAtBarrier;
  self.line = line;
  barrier_votes |= predicate;
  if (++threads_at_barrier == thread_count) {
    for (int thread = 0; thread < thread_count; ++thread) {
      if (threads[thread].line != line) fail("barrier that part of the block never reaches", line);
      make_ready(thread);
    }
    barrier_result = barrier_votes;
    barrier_votes = false;
    threads_at_barrier = 0;
  }
  run_next(&self.stack_pointer);
  return barrier_result;  // still this barrier's: the next one cannot complete without this thread
}

Word warp_exchange(unsigned mask, Word value, int source_lane, int line) {
  return wait_for_warp(mask, value, source_lane, line);
}

unsigned warp_ballot(unsigned mask, bool predicate, int line) {
  return wait_for_warp(mask, predicate, kBallot, line);
}

// The caller has checked `grid` and `block` against the device's limits, and zeroed `outcome`.
extern "C" void simt_launch(KernelEntry entry, const dim3* grid, const dim3* block, void** values,
                            size_t dynamic_bytes, Word seed, unsigned first_x, unsigned count_x, Report* outcome) {
  kernel = entry;
  gridDim = *grid;
  blockDim = *block;
  arguments = values;
  random_state = seed;
  report = outcome;
  report->reason = prepare_launch(dynamic_bytes);
  if (report->reason) return;
  const SignalTrap trap;
  run_grid(first_x, count_x);
}

}  // namespace simt
