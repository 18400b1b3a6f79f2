#include "plan.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "error.h"

namespace jax_fused {
namespace {

constexpr std::string_view kMagic = "jaxfused";
constexpr uint32_t kMax32 = std::numeric_limits<uint32_t>::max();
constexpr uint32_t kMaxPrograms = std::numeric_limits<int32_t>::max();
constexpr uint32_t kMaxProgramsYZ = 65535;
constexpr uint32_t kMaxCluster = 8;  // The most that is portable.
constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxBox = 256;
enum ParameterKind : uint32_t { kPointer, kScalar, kTensorMap };

template <typename... Parts>
Error Corrupt(const Parts&... parts) {
  return Error(Error::kBadCall, "the call is corrupt: ", parts...,
               ". Compile or export the program again.");
}

// The same function as zlib.crc32.
uint32_t Crc32(std::string_view bytes) {
  uint32_t crc = kMax32;
  for (char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (0xEDB88320u * (crc & 1));
  }
  return ~crc;
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view Take(uint64_t count) {
    if (count > rest_.size()) throw Corrupt("its plan ends early");
    std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t Word() {
    std::string_view bytes = Take(8);
    uint64_t word = 0;
    for (size_t i = 8; i-- > 0;) word = word << 8 | static_cast<uint8_t>(bytes[i]);
    return word;
  }

  uint32_t Between(const char* field, uint64_t low = 0, uint64_t high = kMax32) {
    uint64_t value = Word();
    if (value < low || value > high) {
      throw Corrupt(field, " is ", value, ", outside ", low, " to ", high);
    }
    return static_cast<uint32_t>(value);
  }

  std::string Bytes() { return std::string(Take(Word())); }

  // Names reach the driver as C strings, and the user inside error messages.
  std::string Name(const char* field) {
    std::string name = Bytes();
    auto is_printable = [](char c) { return c > ' ' && c <= '~'; };
    if (name.empty() || !std::all_of(name.begin(), name.end(), is_printable)) {
      throw Corrupt(field, " is not a name");
    }
    return name;
  }

 private:
  std::string_view rest_;
};

// Returns the version.
uint64_t ReadHeader(Reader& reader) {
  if (reader.Take(kMagic.size()) != kMagic) throw Corrupt("its plan is not one of jax_fused's");
  const uint64_t version = reader.Word();
  if (version < 1 || version > kPlanVersion) {
    throw Error(Error::kIncompatible, "the call has format version ", version,
                ", but this release reads up to version ", kPlanVersion, ". Upgrade jax_fused.");
  }
  uint64_t checksum = reader.Word();
  if (checksum != Crc32(reader.rest())) throw Corrupt("its plan fails its checksum");
  return version;
}

Stamp ReadStamp(Reader& reader) {
  Stamp stamp;
  stamp.platform = reader.Name("the platform");
  stamp.architecture = reader.Name("the architecture");
  stamp.toolchain_major = reader.Between("the toolchain's major version");
  stamp.toolchain_minor = reader.Between("the toolchain's minor version");
  stamp.warp_size = reader.Between("the warp size", 1, kMaxThreads);
  stamp.shared_bytes = reader.Between("the shared memory size");
  return stamp;
}

void ReadGrid(Reader& reader, uint64_t version, Plan& plan) {
  plan.programs[0] = reader.Between("the number of programs", 1, kMaxPrograms);
  plan.programs_per_sm = reader.Between("the programs per processor");
  plan.threads = reader.Between("the number of threads", 1, kMaxThreads);
  if (version >= 2) {
    plan.programs[1] = reader.Between("the grid's height", 1, kMaxProgramsYZ);
    plan.programs[2] = reader.Between("the grid's depth", 1, kMaxProgramsYZ);
    const uint32_t most = std::min(kMaxCluster, kMaxPrograms / plan.programs[0]);
    plan.attributes.cluster = reader.Between("the cluster's size", 1, most);
    plan.attributes.is_cooperative = reader.Between("the cooperative flag", 0, 1);
    plan.attributes.uses_pdl = reader.Between("the overlap flag", 0, 1);
  }
  if (plan.stamp.platform != "rocm") return;
  if (uint64_t{plan.programs[0]} * plan.threads > kMax32) {
    throw Corrupt("its grid has more threads than HIP can count");
  }
  if (plan.attributes.any()) throw Corrupt("it has launch attributes that only CUDA has");
}

uint32_t ReadBufferIndex(Reader& reader, const Plan& plan) {
  return reader.Between("a buffer index", 0, plan.buffer_bytes.size() - 1);
}

TensorMap ReadTensorMap(Reader& reader, const Plan& plan) {
  TensorMap map;
  map.buffer = ReadBufferIndex(reader, plan);
  map.element_type = reader.Between("a tensor map's element type");
  map.swizzle = reader.Between("a tensor map's swizzle");
  map.rank = reader.Between("a tensor map's rank", 1, kMaxTensorRank);
  bool overflow = false;
  for (uint32_t i = 0; i < map.rank; ++i) {
    map.sizes[i] = reader.Between("a tensor map's size", 1);
    map.byte_strides[i] = reader.Word();
    map.box[i] = reader.Between("a tensor map's box", 1, kMaxBox);
    // The innermost stride is one element, so counting it in full covers the last element.
    uint64_t steps = i == 0 ? map.sizes[i] : map.sizes[i] - 1;
    uint64_t bytes = 0;
    overflow |= __builtin_mul_overflow(steps, map.byte_strides[i], &bytes);
    overflow |= __builtin_add_overflow(map.span_bytes, bytes, &map.span_bytes);
  }
  if (overflow || map.span_bytes > plan.buffer_bytes[map.buffer]) {
    throw Corrupt("a tensor map reaches past the end of buffer ", map.buffer);
  }
  return map;
}

Parameter ReadParameter(Reader& reader, const Plan& plan) {
  switch (reader.Between("a parameter's kind", kPointer, kTensorMap)) {
    case kPointer:
      return Pointer{ReadBufferIndex(reader, plan)};
    case kScalar:
      return Scalar{reader.Word()};
    default:
      return ReadTensorMap(reader, plan);
  }
}

}  // namespace

uint32_t StatedChecksum(std::string_view plan) {
  constexpr size_t kOffset = kMagic.size() + sizeof(uint64_t);
  uint32_t checksum = 0;
  if (plan.size() >= kOffset + sizeof checksum) {
    std::memcpy(&checksum, &plan[kOffset], sizeof checksum);
  }
  return checksum;
}

Plan DecodePlan(std::string_view bytes) {
  Reader reader(bytes);
  const uint64_t version = ReadHeader(reader);
  Plan plan;
  plan.stamp = ReadStamp(reader);
  plan.kernel_name = reader.Name("the kernel");
  plan.image_digest = reader.Bytes();
  plan.image_bytes = reader.Word();
  plan.image_checksum = reader.Between("the binary's checksum");
  ReadGrid(reader, version, plan);
  plan.buffer_bytes.resize(reader.Between("the number of buffers", 1, kMaxParameters));
  for (uint64_t& size : plan.buffer_bytes) size = reader.Word();
  plan.parameters.resize(reader.Between("the number of parameters", 0, kMaxParameters));
  size_t tensor_maps = 0;
  for (Parameter& parameter : plan.parameters) {
    parameter = ReadParameter(reader, plan);
    tensor_maps += std::holds_alternative<TensorMap>(parameter);
  }
  if (tensor_maps > kMaxTensorMaps) throw Corrupt("it has ", tensor_maps, " tensor maps");
  if (!reader.rest().empty()) throw Corrupt("its plan has bytes left over");
  return plan;
}

void CheckImage(const Plan& plan, std::string_view image) {
  if (image.size() != plan.image_bytes || Crc32(image) != plan.image_checksum) {
    throw Corrupt("its binary fails its checksum");
  }
}

}  // namespace jax_fused
