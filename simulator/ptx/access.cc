// The instructions that read and write memory.
#include "ptx/access.h"

#include <cstring>

#include "ptx/numbers.h"

namespace simulator::ptx {
namespace {

constexpr int kMostParts = 8;

template <typename Element>
void LoadAs(const Step& step) {
  const int parts = step.parts(0);
  const Access source(step, 1, SpaceOf(step.instruction), parts * sizeof(Element), false);
  Row* targets[kMostParts];
  for (int i = 0; i < parts; ++i) targets[i] = &step.Target(i);
  const Type type = step.instruction.type;
  step.ForEachLane([&](int lane) {
    const Element* const elements = reinterpret_cast<const Element*>(source[lane]);
    for (int i = 0; i < parts; ++i) {
      (*targets[i])[lane] = type.is_signed() ? Signed(elements[i], type.bits) : elements[i];
    }
  });
}

template <typename Element>
void StoreAs(const Step& step) {
  const int parts = step.parts(1);
  const Access target(step, 0, SpaceOf(step.instruction), parts * sizeof(Element), true);
  const Row* sources[kMostParts];
  for (int i = 0; i < parts; ++i) sources[i] = &step.Source(1, i);
  step.ForEachLane([&](int lane) {
    Element* const elements = reinterpret_cast<Element*>(target[lane]);
    for (int i = 0; i < parts; ++i) elements[i] = (*sources[i])[lane];
  });
}

template <Handler k8, Handler k16, Handler k32, Handler k64>
void BySize(const Step& step) {
  switch (step.instruction.type.bytes()) {
    case 1:
      return k8(step);
    case 2:
      return k16(step);
    case 4:
      return k32(step);
    case 8:
      return k64(step);
    default:
      step.FailAsUnknown();
  }
}

// `atom` has a target for the old value before the operands of `red`.
template <bool kReturnsOld>
void Atomic(const Step& step) {
  const Type type = step.instruction.type;
  const Access access(step, kReturnsOld, SpaceOf(step.instruction), type.bytes(), true);
  const Row &given = step.Source(kReturnsOld + 1), &replacement = step.Source(kReturnsOld + 2);
  step.ForEachLane([&](int lane) {
    char* const place = access[lane];
    Word old = 0;
    std::memcpy(&old, place, type.bytes());
    Word value = Combined(old, given[lane], step.instruction);
    if (step.Has(k_cas)) value = old == Unsigned(given[lane], type.bits) ? replacement[lane] : old;
    std::memcpy(place, &value, type.bytes());
    if (kReturnsOld) step.Target()[lane] = old;
  });
}

// `cp.async` copies at once, so a missing wait for it goes unseen.
void CopyToShared(const Step& step) {
  if (!step.Has(k_global)) return;  // It commits or waits.
  const size_t bytes = step.Source(2)[0];
  const Access target(step, 0, Space::kShared, bytes, true);
  const Access source(step, 1, Space::kGlobal, bytes, false);
  const bool is_partial = step.instruction.operands.size() > 3;
  step.ForEachLane([&](int lane) {
    const size_t given = is_partial ? Unsigned(step.Source(3)[lane], 32) : bytes;
    std::memset(target[lane], 0, bytes);
    if (given) std::memcpy(target[lane], source[lane], given);
  });
}

void ConvertAddress(const Step& step) {
  if (step.Has(k_to)) return step.Assign([](Word a) { return a & ~(kSharedTag | kLocalTag); });
  if (step.Has(k_shared)) return step.Assign([](Word a) { return kSharedTag | Unsigned(a, 32); });
  if (step.Has(k_local)) return step.Assign([](Word a) { return kLocalTag | Unsigned(a, 32); });
  step.Assign([](Word a) { return a; });
}

// One thread runs all of a kernel, in order, and has no cache.
void Ignore(const Step&) {}

constexpr Operation kOperations[] = {
    {"ld", BySize<LoadAs<uint8_t>, LoadAs<uint16_t>, LoadAs<uint32_t>, LoadAs<uint64_t>>},
    {"st", BySize<StoreAs<uint8_t>, StoreAs<uint16_t>, StoreAs<uint32_t>, StoreAs<uint64_t>>},
    {"atom", Atomic<true>},
    {"red", Atomic<false>},
    {"cp", CopyToShared},
    {"cvta", ConvertAddress},
    {"membar", Ignore},
    {"fence", Ignore},
    {"prefetch", Ignore},
    {"createpolicy", Ignore},
    {"griddepcontrol", Ignore}};

}  // namespace

std::span<const Operation> MemoryOperations() { return kOperations; }

}  // namespace simulator::ptx
