// The limit: the memory traffic of a step with no arithmetic to speak of. Built for the host CPU.
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <cstdint>

namespace {

constexpr int64_t kBlock = 32;  // One cache line of 16-bit values.
constexpr int64_t kAhead = 512;

template <typename T>
void Prefetch(const T* block, int64_t ahead) {
  for (int64_t i = 0; i < kBlock; i += 64 / sizeof(T)) __builtin_prefetch(block + ahead + i, 0, 2);
}

template <typename T>
void Touch(T* __restrict block, uint16_t by, int64_t ahead) {
  if (ahead) Prefetch(block, ahead);
  for (int i = 0; i < kBlock; ++i) block[i] ^= by;
}

template <typename T>
T Read(const T* block, int64_t ahead) {
  if (ahead) Prefetch(block, ahead);
  return block[0] | block[kBlock - 1];
}

void Write(uint16_t* block, uint16_t value) {
#ifdef __SSE2__
  for (int i = 0; i < kBlock; i += 8) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(block + i), _mm_set1_epi16(value));
  }
#else
  for (int i = 0; i < kBlock; ++i) block[i] = value;
#endif
}

// Reads `grads`, reads and writes the next three, and writes `out` if there is one.
template <typename Grad, typename A, typename B, typename C>
void Pass(int64_t size, bool prefetch, const Grad* grads, A* a, B* b, C* c, uint16_t* out) {
  const int64_t ahead = prefetch ? kAhead : 0;
#pragma omp parallel for schedule(dynamic, 4096)
  for (int64_t i = 0; i < size / kBlock * kBlock; i += kBlock) {
    const uint16_t bit = Read(grads + i, ahead) & 1;
    Touch(a + i, bit, ahead);
    Touch(b + i, bit, ahead);
    Touch(c + i, bit, ahead);
    if (out) Write(out + i, bit);
  }
}

// The read of the gradient for its norm.
int NormPass(int64_t size, bool prefetch, const uint16_t* grads) {
  int bits = 0;
#pragma omp parallel for schedule(dynamic, 4096) reduction(| : bits)
  for (int64_t i = 0; i < size / kBlock * kBlock; i += kBlock) {
    bits |= Read(grads + i, prefetch ? 4 * kAhead : 0);
  }
  return bits;
}

}  // namespace

extern "C" void fp32_step(int64_t size, bool prefetch, const uint32_t* grads, uint32_t* params,
                          uint32_t* mu, uint32_t* nu) {
  Pass(size, prefetch, grads, params, mu, nu, nullptr);
}

extern "C" int mixed_step(int64_t size, bool prefetch, const uint16_t* grads, uint32_t* params,
                          uint32_t* mu, uint32_t* nu, uint16_t* out) {
  const int bits = NormPass(size, prefetch, grads);
  Pass(size, prefetch, grads, params, mu, nu, out);
  return bits;
}

extern "C" int packed_step(int64_t size, bool prefetch, const uint16_t* grads, uint16_t* upper,
                           uint8_t* residuals, uint16_t* moments) {
  const int bits = NormPass(size, prefetch, grads);
  Pass(size, prefetch, grads, upper, residuals, moments, nullptr);
  return bits;
}
