// Whether a call through our declaration of a function passes what the vendor's expects.
#include <type_traits>

template <typename T>
constexpr bool kIsInteger = std::is_integral_v<T> || std::is_enum_v<T>;

// We write a vendor's enum as int, its handle as void*, and its struct as one of the same size.
template <typename Ours, typename Theirs>
constexpr bool SameType() {
  if constexpr (std::is_const_v<Ours> != std::is_const_v<Theirs>) {
    return false;
  } else if constexpr (std::is_function_v<Ours>) {
    return std::is_same_v<Ours, Theirs>;
  } else if constexpr (std::is_void_v<Ours>) {
    return std::is_void_v<Theirs> || std::is_class_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return SameType<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_class_v<Ours> && std::is_class_v<Theirs>) {
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs);
  } else if constexpr (kIsInteger<Ours> && kIsInteger<Theirs>) {
    return sizeof(Ours) == sizeof(Theirs) &&
           (std::is_enum_v<Theirs> || std::is_signed_v<Ours> == std::is_signed_v<Theirs>);
  } else {
    return false;
  }
}

template <typename Result, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool SameAbi(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) != sizeof...(Theirs)) {
    return false;
  } else {
    return SameType<Result, TheirResult>() && (SameType<Ours, Theirs>() && ...);
  }
}

constexpr bool SameText(const char* a, const char* b) {
  return *a == *b && (!*a || SameText(a + 1, b + 1));
}

template <typename Signature>
constexpr Signature* kNull = nullptr;

// A header may define a name as a later version's symbol, which dlsym would not give us.
#define EXPANDED(name) #name
#define CHECK_FUNCTION(name, ...)                             \
  static_assert(SameAbi(kNull<__VA_ARGS__>, &::name), #name); \
  static_assert(SameText(#name, EXPANDED(name)), #name);
