// The small parts of PTX's text: words, numbers, types and declarations.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace simulator::ptx {

inline constexpr std::string_view kSpace = " \t\n\r";

std::string_view Trim(std::string_view text);
// The parts are trimmed, and none is empty.
std::vector<std::string_view> Split(std::string_view text, std::string_view separators);
inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

// An integer, or the bits of a float such as 0f3F800000.
uint64_t ParseNumber(std::string_view word);

enum class Kind { kBits, kUnsigned, kSigned, kFloat, kBfloat, kPredicate };

struct Type {
  bool is_float() const { return kind == Kind::kFloat || kind == Kind::kBfloat; }
  bool is_signed() const { return kind == Kind::kSigned; }
  int bytes() const { return bits / 8 * (is_pair ? 2 : 1); }

  Kind kind = Kind::kBits;
  int bits = 0;          // Of one number. Zero for no type.
  bool is_pair = false;  // As f16x2 is.
};

std::optional<Type> ParseType(std::string_view word);

// Such as `.shared .align 4 .b8 name[64] = {1, 2}`.
struct Variable {
  explicit Variable(std::string_view declaration);

  // Adds it to a space that has `end` bytes so far, and returns its offset there.
  size_t PlaceAfter(size_t& end) const;

  std::string name;
  size_t alignment = 1, element_bytes = 1, bytes = 0;
  bool is_extern = false;
  std::vector<uint64_t> values;
};

}  // namespace simulator::ptx
