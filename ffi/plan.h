// The `plan` attribute of a custom call. jax_fused/_runtime/plan.py writes it, and
// docs/architecture.md gives the format.
#ifndef JAX_FUSED_FFI_PLAN_H_
#define JAX_FUSED_FFI_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "stamp.h"

namespace jax_fused {

inline constexpr uint32_t kPlanVersion = 2;  // The newest. Every earlier one is read too.
inline constexpr size_t kMaxParameters = 256;
inline constexpr size_t kMaxTensorMaps = 16;
inline constexpr uint32_t kMaxTensorRank = 5;

struct Pointer {
  uint32_t buffer = 0;
};

// The driver reads as many low bytes as the kernel's parameter has.
struct Scalar {
  uint64_t bits = 0;
};

// A TMA descriptor. Dimensions run from the innermost outwards.
struct TensorMap {
  uint32_t buffer = 0;
  uint32_t element_type = 0;  // CUtensorMapDataType
  uint32_t swizzle = 0;       // CUtensorMapSwizzle
  uint32_t rank = 0;
  uint64_t sizes[kMaxTensorRank] = {};
  uint64_t byte_strides[kMaxTensorRank] = {};
  uint32_t box[kMaxTensorRank] = {};
  uint64_t span_bytes = 0;  // Derived: from the first element to the end of the last.
};

using Parameter = std::variant<Pointer, Scalar, TensorMap>;

// Only CUDA has these.
struct LaunchAttributes {
  uint32_t cluster = 1;  // CTAs in each program.
  bool is_cooperative = false;
  bool uses_pdl = false;  // Programmatic dependent launch.

  bool any() const { return cluster != 1 || is_cooperative || uses_pdl; }
};

struct Plan {
  Stamp stamp;
  std::string kernel_name;
  std::string image_digest;
  uint64_t image_bytes = 0;
  uint32_t image_checksum = 0;
  uint32_t programs[3] = {1, 1, 1};
  // If not 0, the kernel loops over its work, and x is capped at this many CTAs per SM.
  uint32_t programs_per_sm = 0;
  uint32_t threads = 0;
  LaunchAttributes attributes;
  std::vector<uint64_t> buffer_bytes;  // Operands, then results.
  std::vector<Parameter> parameters;
};

// Both throw on anything truncated, corrupt or out of range.
Plan DecodePlan(std::string_view bytes);
void CheckImage(const Plan& plan, std::string_view image);

// As its header gives it, unchecked. 0 if there is no header.
uint32_t StatedChecksum(std::string_view plan);

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_PLAN_H_
