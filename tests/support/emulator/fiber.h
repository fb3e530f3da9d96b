// Switching between stacks on x86-64. swapcontext() would do, but for the system call in every switch.
#pragma once

#include <stddef.h>
#include <sys/mman.h>

namespace simt {

constexpr size_t kPageBytes = 4096;

// Saves the running fiber's stack pointer in `*from`, and resumes the fiber whose stack pointer is `to`.
extern "C" void switch_fiber(void** from, void* to);

constexpr int kSavedRegisters = 6;  // those that the System V ABI has a callee preserve
asm(R"(
  .pushsection .text
  .type switch_fiber, @function
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// Returns a stack pointer that, when switched to, runs `entry`. It must never return.
inline void* new_fiber(char* stack_top, void (*entry)()) {
  void** slot = reinterpret_cast<void**>(stack_top);
  *--slot = nullptr;  // where a call would have left its return address: the ABI's alignment counts on it
  *--slot = reinterpret_cast<void*>(entry);
  return slot - kSavedRegisters;
}

// Maps whole pages between two inaccessible ones. Returns the end of the usable part, or null.
inline char* map_between_guards(size_t bytes) {
  void* mapping = mmap(nullptr, bytes + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(mapping) + kPageBytes;
  return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0 ? start + bytes : nullptr;
}

}  // namespace simt
