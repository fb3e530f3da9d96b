// Turns signals and failed sanitizer checks inside a kernel into calls of `fail`.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <ucontext.h>

namespace simt {

// Abandons the launch, blaming the running thread. Give the line if it is known, or else the instruction.
[[noreturn]] void fail(const char* reason, int line, void* instruction = nullptr);

// While one of these exists, a crash on the thread that made it fails the launch, not the process.
class SignalTrap {
 public:
  SignalTrap() {
    active = this;
    // The handler needs a stack of its own, since the fault may be that a fiber has used up its stack.
    static char handler_stack[1 << 16];
    const stack_t stack = {handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, &previous_stack);

    struct sigaction action = {};
    action.sa_sigaction = handle;
    // The handler never returns, so nothing would unblock the signal if SA_NODEFER were left out.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : kSignals) sigaction(number, &action, &previous_actions[number]);
  }

  ~SignalTrap() {
    for (int number : kSignals) sigaction(number, &previous_actions[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static void handle(int number, siginfo_t*, void* context) {
    if (!pthread_equal(pthread_self(), active->owner)) {
      // Not the kernel's doing. Returning repeats the instruction, this time under the usual handler.
      sigaction(number, &active->previous_actions[number], nullptr);
      return;
    }
    const char* reason = number == SIGFPE   ? "integer division by zero"
                         : number == SIGILL ? "illegal instruction"
                                            : "invalid memory access";
    fail(reason, 0, reinterpret_cast<void*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]));
  }

  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  static inline SignalTrap* active;
  const pthread_t owner = pthread_self();
  struct sigaction previous_actions[NSIG];
  stack_t previous_stack;
};

// The first member of every record that -fsanitize passes to its handlers.
struct SourceLocation {
  const char* file;
  int line, column;
};

}  // namespace simt

// These stand in for libubsan. Unlike a bare trap instruction, they can say which check failed, and where.
#define SIMT_SANITIZER_HANDLER(check, reason)                                          \
  extern "C" void __ubsan_handle_##check##_abort(const simt::SourceLocation* where) { \
    simt::fail(reason, where->line);                                                   \
  }
SIMT_SANITIZER_HANDLER(type_mismatch_v1, "misaligned access")
SIMT_SANITIZER_HANDLER(out_of_bounds, "array index out of bounds")
SIMT_SANITIZER_HANDLER(add_overflow, "signed overflow in an addition")
SIMT_SANITIZER_HANDLER(sub_overflow, "signed overflow in a subtraction")
SIMT_SANITIZER_HANDLER(mul_overflow, "signed overflow in a multiplication")
SIMT_SANITIZER_HANDLER(negate_overflow, "signed overflow in a negation")
SIMT_SANITIZER_HANDLER(divrem_overflow, "signed overflow in a division")
#undef SIMT_SANITIZER_HANDLER
