// Gives a kernel of any signature the same two entry points. Included after the source that defines it.
#pragma once

namespace simt {

// The caller's copy of an argument need not be aligned.
template <class T>
T read_argument(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  // Braces evaluate from left to right, which the parentheses of a plain call do not promise.
  struct InOrder {
    InOrder(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  InOrder{kernel, read_argument<Parameters>(*arguments++)...};
}

template <class... Parameters>
const int* parameter_sizes(void (*)(Parameters...)) {
  static const int zero_terminated[] = {sizeof(Parameters)..., 0};
  return zero_terminated;
}

}  // namespace simt

#pragma GCC visibility push(default)
extern "C" void simt_run_thread(void** arguments) { simt::call(SIMT_KERNEL, arguments); }
extern "C" const int* simt_parameter_sizes() { return simt::parameter_sizes(SIMT_KERNEL); }
#pragma GCC visibility pop
