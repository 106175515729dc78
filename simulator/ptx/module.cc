#include "ptx/module.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace simulator::ptx {
namespace {

// Without comments, and without the directives that end with their line and not with a semicolon.
std::string Stripped(std::string_view text) {
  std::string stripped;
  for (std::string_view line : Split(text, "\n")) {
    line = line.substr(0, line.find("//"));
    const auto starts_line = [&](std::string_view word) { return line.starts_with(word); };
    constexpr std::string_view kHeader[] = {".version", ".target", ".address_size", ".file"};
    if (std::ranges::none_of(kHeader, starts_line)) stripped.append(line).push_back('\n');
  }
  return stripped;
}

size_t ClosingBrace(std::string_view text, size_t opening) {
  size_t at = opening;
  for (int depth = 1; depth;) {
    at = text.find_first_of("{}", at + 1);
    depth += text.at(at) == '{' ? 1 : -1;
  }
  return at;
}

}  // namespace

const Program& Kernel::program() {
  std::call_once(decoded_, [&] { program_ = Decode(source_, globals_); });
  return program_;
}

Module::Module(std::string_view source, int device) {
  const std::string stripped = Stripped(source);
  const std::string_view text = stripped;
  for (size_t begin = 0, end; (end = text.find_first_of(";{=", begin)) != text.npos;
       begin = end + 1) {
    if (text[end] == '=') end = text.find(';', end);  // An initializer has braces too.
    const std::string_view head = Trim(text.substr(begin, end - begin));
    if (text[end] == '{') {
      const size_t opening = std::exchange(end, ClosingBrace(text, end));
      if (Contains(head, ".entry")) AddKernel(head, text.substr(opening + 1, end - opening - 1));
    } else if (Contains(head, ".func")) {
      continue;  // A call of it is not simulated.
    } else if (Contains(head, ".shared")) {
      shared_.emplace_back(head);
    } else if (Contains(head, ".global") || Contains(head, ".const")) {
      AddGlobal(Variable(head), device);
    }
  }
}

Module::~Module() {
  for (const auto& [name, global] : globals_) Unmap(global.address);
}

Kernel* Module::FindKernel(const std::string& name) {
  return kernels_.contains(name) ? &kernels_.at(name) : nullptr;
}

const Global* Module::FindGlobal(const std::string& name) const {
  return globals_.contains(name) ? &globals_.at(name) : nullptr;
}

void Module::AddKernel(std::string_view head, std::string_view body) {
  constexpr std::string_view kEntry = ".entry";
  const auto parts = Split(head.substr(head.find(kEntry) + kEntry.size()), "(),");
  const std::string name(parts[0]);
  Source source{name, std::string(body), {}, shared_};
  for (const std::string_view part : parts) {
    if (part.starts_with(".param")) source.parameters.emplace_back(part);
  }
  kernels_.try_emplace(name, std::move(source), addresses_);
}

void Module::AddGlobal(const Variable& variable, int device) {
  const size_t bytes = std::max<size_t>(variable.bytes, 1);
  const Address address = Reserve(bytes);
  Map(address, bytes, device);
  char* place = Bytes(address, bytes);
  std::memset(place, 0, bytes);
  for (const uint64_t value : variable.values) {
    std::memcpy(place, &value, variable.element_bytes);
    place += variable.element_bytes;
  }
  globals_[variable.name] = {address, variable.bytes};
  addresses_[variable.name] = address;
}

}  // namespace simulator::ptx
