#include "ptx/syntax.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace simulator::ptx {

std::string_view Trim(std::string_view text) {
  const size_t first = text.find_first_not_of(kSpace);
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string_view> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (size_t begin = 0, end; begin < text.size(); begin = end + 1) {
    end = std::min(text.find_first_of(separators, begin), text.size());
    const std::string_view part = Trim(text.substr(begin, end - begin));
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

uint64_t ParseNumber(std::string_view word) {
  const std::string text(word);
  const bool is_float = text.size() > 2 && text[0] == '0' && Contains("fFdD", word.substr(1, 1));
  return is_float ? std::strtoull(&text[2], nullptr, 16) : std::strtoull(&text[0], nullptr, 0);
}

std::optional<Type> ParseType(std::string_view word) {
  constexpr std::pair<std::string_view, Kind> kPrefixes[] = {{"bf", Kind::kBfloat},
                                                             {"b", Kind::kBits},
                                                             {"u", Kind::kUnsigned},
                                                             {"s", Kind::kSigned},
                                                             {"f", Kind::kFloat}};
  if (word == "pred") return Type{Kind::kPredicate, 1};
  for (const auto& [prefix, kind] : kPrefixes) {
    if (!word.starts_with(prefix)) continue;
    const std::string_view size = word.substr(prefix.size());
    if (size.empty() || !std::isdigit(size[0])) return std::nullopt;
    return Type{kind, static_cast<int>(ParseNumber(size)), size.ends_with("x2")};
  }
  return std::nullopt;
}

Variable::Variable(std::string_view declaration) {
  const size_t equals = std::min(declaration.find('='), declaration.size());
  for (const std::string_view word : Split(declaration.substr(equals), "={},")) {
    values.push_back(ParseNumber(word));
  }
  const std::vector<std::string_view> words = Split(declaration.substr(0, equals), kSpace);
  const bool is_pointer = Contains(declaration, ".ptr");  // Its .align is of what it points to.
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    is_extern |= words[i] == ".extern";
    if (words[i] == ".align" && !is_pointer) alignment = ParseNumber(words[i + 1]);
    if (!words[i].starts_with('.')) continue;
    if (const std::optional<Type> type = ParseType(words[i].substr(1))) {
      element_bytes = type->bytes();
    }
  }
  const std::string_view last = words.back();
  const size_t bracket = last.find('[');
  name = last.substr(0, bracket);
  bytes = element_bytes * (bracket == last.npos ? 1 : ParseNumber(last.substr(bracket + 1)));
  alignment = std::max(alignment, element_bytes);
}

size_t Variable::PlaceAfter(size_t& end) const {
  const size_t offset = (end + alignment - 1) / alignment * alignment;
  end = offset + bytes;
  return offset;
}

}  // namespace simulator::ptx
