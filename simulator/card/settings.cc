#include "card/settings.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <map>

#include "card/errors.h"

namespace simulator {
namespace {

int64_t FromEnvironment(const char* name, int64_t otherwise, int64_t most) {
  const char* const text = std::getenv(name);
  if (!text) return otherwise;
  const char* const end = text + std::strlen(text);
  int64_t value = -1;
  if (std::from_chars(text, end, value).ptr != end || value < 0 || value > most) {
    Die(std::string(name) + " must be a whole number up to " + std::to_string(most));
  }
  return value;
}

int64_t Mebibytes(const char* name, int64_t otherwise) {
  return FromEnvironment(name, otherwise, 1 << 30) << 20;
}

}  // namespace

Settings& settings() {
  static Settings values{.devices = FromEnvironment("CUDA_SIM_DEVICES", 1, kMostDevices),
                         .total_bytes = Mebibytes("CUDA_SIM_MIB", 24217),
                         .taken_bytes = Mebibytes("CUDA_SIM_TAKEN_MIB", 400),
                         .most_pinned_bytes = Mebibytes("CUDA_SIM_PIN_MIB", 1 << 30)};
  return values;
}

}  // namespace simulator

int64_t simulator_set(const char* name, int64_t value) {
  using simulator::Settings;
  const std::map<std::string, Settings::Value Settings::*> members = {
      {"total_bytes", &Settings::total_bytes},
      {"taken_bytes", &Settings::taken_bytes},
      {"most_pinned_bytes", &Settings::most_pinned_bytes},
      {"late_streams", &Settings::late_streams},
      {"time_percent", &Settings::time_percent},
      {"skips", &Settings::skips}};
  if (!members.contains(name)) simulator::Die(std::string("there is no setting ") + name);
  return (simulator::settings().*members.at(name)).exchange(value);
}
