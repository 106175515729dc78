// The cards' memory, and the host memory that is pinned for them.
//
// A device address faults when the CPU touches it. Its bytes lie elsewhere, and no address is ever
// used twice, so that a stale one is found out too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace simulator {

using Address = uint64_t;

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Memory that a card can reach.
struct Range {
  bool Holds(Address address, size_t bytes) const {
    return begin <= address && address + bytes <= end;
  }
  char* At(Address address) const { return bytes + (address - begin); }

  Address begin = 0, end = 0;
  char* bytes = nullptr;  // Where the CPU finds them.
  int device = -1;        // Below zero for pinned memory.
};

// A card's capacity. `Take` throws a `Failure` if it has no more.
void Take(int device, size_t bytes);
void GiveBack(int device, size_t bytes);
size_t FreeBytes(int device);

Address Reserve(size_t bytes);
bool IsReserved(Address address);
void Map(Address address, size_t bytes, int device);
Range Unmap(Address address);

void Pin(void* memory, size_t bytes);
size_t Unpin(void* memory);
bool OverlapsPinned(Address address, size_t bytes);

// The range that holds the address. Mappings that touch are one range, and registrations are not.
std::optional<Range> Find(Address address);

// Like `Find`, but it ends the process as a fault on a card ends a context.
Range Reach(Address address, size_t bytes);
inline char* Bytes(Address address, size_t bytes) { return Reach(address, bytes).At(address); }

}  // namespace simulator
