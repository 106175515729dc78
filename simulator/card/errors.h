// The three ways in which a call goes wrong.
#pragma once

#include <cuda.h>

#include <string>

namespace simulator {

// What a card would answer to a sound program too, such as that it is full. `Call` returns it.
struct Failure {
  CUresult result;
};

// The caller has broken a rule of the driver. This says which, counts it and throws a `Failure`.
[[noreturn]] void Refuse(CUresult result, const std::string& why);

// The program has faulted on the card, or needs what is not simulated.
[[noreturn]] void Die(const std::string& why);

}  // namespace simulator
