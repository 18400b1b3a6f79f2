// Hands a call on the CPU to the kernel interpreter, which is Python code.
#ifndef JAX_FUSED_FFI_INTERPRETER_H_
#define JAX_FUSED_FFI_INTERPRETER_H_

#include <string_view>
#include <vector>

#include "launcher.h"

namespace jax_fused {

// It writes into `message` only if it fails.
using Interpreter = void (*)(const char* call, size_t call_size, const Buffer* buffers,
                             size_t buffer_count, char* message, size_t message_capacity);

// Waits for the calls that are running. Python sets nullptr when it is about to exit.
void SetInterpreter(Interpreter interpreter);

// `buffers` has the operands, and then the results.
void RunInterpreter(std::string_view call, const std::vector<Buffer>& buffers, size_t operands);

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_INTERPRETER_H_
