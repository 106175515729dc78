// A module of PTX: its kernels, and its variables in device memory.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

#include "card/memory.h"
#include "ptx/program.h"

namespace simulator::ptx {

struct Global {
  Address address;
  size_t bytes;
};

// What one block moves and multiplies, as a mean over some blocks of a kernel's first launch.
struct BlockCost {
  double bytes = 0, flops = 0;
};

class Kernel {
 public:
  Kernel(Source source, const Symbols& globals) : source_(std::move(source)), globals_(globals) {}

  const std::string& name() const { return source_.name; }
  const Program& program();  // Decoded when it is first needed.

  std::atomic<int64_t> launches = 0;
  std::once_flag measured;
  BlockCost cost;

 private:
  const Source source_;
  const Symbols& globals_;
  std::once_flag decoded_;
  Program program_;
};

class Module {
 public:
  Module(std::string_view text, int device);
  ~Module();

  Kernel* FindKernel(const std::string& name);
  const Global* FindGlobal(const std::string& name) const;

 private:
  void AddKernel(std::string_view head, std::string_view body);
  void AddGlobal(const Variable& variable, int device);

  std::map<std::string, Kernel> kernels_;
  std::map<std::string, Global> globals_;
  Symbols addresses_;  // Of the globals.
  std::vector<Variable> shared_;
};

}  // namespace simulator::ptx
