// A vendor's library, found at run time so that building needs no SDK.
#ifndef JAX_FUSED_FFI_SHARED_LIBRARY_H_
#define JAX_FUSED_FFI_SHARED_LIBRARY_H_

#include <dlfcn.h>

#include "error.h"

namespace jax_fused {

template <typename Signature>
struct Function {
  const char* name;
  Signature* call;
};

struct SharedLibrary {
  void* handle;
  const char* description;
  const char* fix;  // For a library that is too old.

  template <typename Signature>
  Function<Signature> Find(const char* name) const {
    void* symbol = dlsym(handle, name);
    if (!symbol) throw Error(Error::kIncompatible, description, " lacks ", name, ". ", fix);
    return {name, reinterpret_cast<Signature*>(symbol)};
  }
};

// Turns an entry of cuda_api.h or hip_api.h into a member of a class that has a `library_`.
#define JAX_FUSED_FUNCTION_MEMBER(name, ...) \
  const Function<__VA_ARGS__> name = library_.Find<__VA_ARGS__>(#name);

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_SHARED_LIBRARY_H_
