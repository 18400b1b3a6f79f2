#ifndef JAX_FUSED_FFI_ERROR_H_
#define JAX_FUSED_FFI_ERROR_H_

#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_fused {

// Every failure is thrown as an Error. handler.cc turns it into an XLA error.
class Error : public std::runtime_error {
 public:
  enum Kind { kBadCall, kIncompatible, kDriver };

  template <typename... Parts>
  explicit Error(Kind kind, const Parts&... parts)
      : std::runtime_error(Join(parts...)), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  template <typename... Parts>
  static std::string Join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }

  Kind kind_;
};

inline Error DriverError(const char* function, int status, const char* name, const char* text) {
  return Error(Error::kDriver, function, " failed with ", name ? name : "an unknown error", " (",
               status, "): ", text ? text : "no description");
}

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_ERROR_H_
