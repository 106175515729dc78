// The calls of cuBLAS and cuBLASLt with which XLA multiplies matrices. The numbers are NVIDIA's.
#include <algorithm>
#include <cstring>
#include <map>

#include "card/errors.h"
#include "libraries/product.h"

using namespace simulator;

namespace {

constexpr int kSuccess = 0;
constexpr int kVersion[] = {13, 9, 0};

enum LayoutKey { kType = 0, kIsRowMajor, kRows, kColumns, kLeading, kBatches, kBatchStep };
enum ProductKey {
  kComputeType = 0,
  kScaleType = 1,
  kTransposesA = 3,
  kTransposesB = 4,
  kEpilogue = 7,
  kBias = 8,
  kAuxiliary = 11
};
enum EpilogueBit { kPlain = 1, kRelu = 2, kAddsBias = 4, kGelu = 32, kKeepsAuxiliary = 128 };
constexpr size_t kHeuristicBytes = 96;

using Descriptor = std::map<int, int64_t>;

struct Handle {
  CUstream stream = nullptr;
};

Float FloatOf(int64_t data_type) {
  const std::map<int64_t, Float> types = {
      {0, Float::kSingle}, {1, Float::kDouble}, {2, Float::kHalf}, {14, Float::kBfloat}};
  if (!types.contains(data_type)) Die("a product of type " + std::to_string(data_type));
  return types.at(data_type);
}

double Scalar(const void* value, const Matrix& result) {
  const Float type = result.type == Float::kDouble ? Float::kDouble : Float::kSingle;
  return Load<double>(static_cast<const char*>(value), type);
}

Matrix MatrixOf(const void* address, Descriptor& layout) {
  const int64_t row_step = layout[kIsRowMajor] ? layout[kLeading] : 1;
  const int64_t column_step = layout[kIsRowMajor] ? 1 : layout[kLeading];
  return {AddressOf(address), FloatOf(layout[kType]), layout[kRows], layout[kColumns], row_step,
          column_step,        layout[kBatchStep]};
}

// `rows` and `columns` are those after any transposition.
Matrix ColumnMajor(const void* address, int type, bool is_transposed, int rows, int columns,
                   int leading, int64_t batch_step) {
  if (is_transposed) std::swap(rows, columns);
  const Matrix stored{AddressOf(address), FloatOf(type), rows, columns, 1, leading, batch_step};
  return stored.TransposedIf(is_transposed);
}

template <typename Value>
int Return(Value* place, Value value) {
  *place = value;
  return kSuccess;
}

}  // namespace

#define SIMULATOR_DESCRIPTOR(name)                                                          \
  int name##SetAttribute(Descriptor* descriptor, int key, const void* value, size_t size) { \
    int64_t wide = 0;                                                                       \
    std::memcpy(&wide, value, std::min(size, sizeof wide));                                 \
    return Return(&(*descriptor)[key], wide);                                               \
  }                                                                                         \
  int name##GetAttribute(Descriptor* descriptor, int key, void* value, size_t size,         \
                         size_t* written) {                                                 \
    std::memcpy(value, &(*descriptor)[key], std::min(size, sizeof(int64_t)));               \
    return written ? Return(written, size) : kSuccess;                                      \
  }                                                                                         \
  int name##Destroy(Descriptor* descriptor) {                                               \
    delete descriptor;                                                                      \
    return kSuccess;                                                                        \
  }

extern "C" {

int cublasCreate_v2(Handle** handle) { return Return(handle, new Handle); }
int cublasDestroy_v2(Handle* handle) {
  delete handle;
  return kSuccess;
}
int cublasGetProperty(int part, int* value) { return Return(value, kVersion[part]); }
size_t cublasLtGetVersion() { return kVersion[0] * 10000 + kVersion[1] * 100 + kVersion[2]; }
int cublasGetVersion_v2(Handle*, int* version) {
  return Return<int>(version, cublasLtGetVersion());
}
const char* cublasGetStatusString(int) { return "a call of cuBLAS that is not simulated"; }
int cublasSetStream_v2(Handle* handle, CUstream stream) { return Return(&handle->stream, stream); }
int cublasGetStream_v2(Handle* handle, CUstream* stream) { return Return(stream, handle->stream); }
int cublasGetPointerMode_v2(Handle*, int* mode) { return Return(mode, 0); }
int cublasSetPointerMode_v2() { return kSuccess; }
int cublasGetMathMode(Handle*, int* mode) { return Return(mode, 0); }
int cublasSetMathMode() { return kSuccess; }
int cublasSetWorkspace_v2() { return kSuccess; }

int cublasGemmStridedBatchedEx(Handle* handle, int transposes_a, int transposes_b, int rows,
                               int columns, int depth, const void* alpha, const void* a, int a_type,
                               int a_leading, long long a_step, const void* b, int b_type,
                               int b_leading, long long b_step, const void* beta, void* c,
                               int c_type, int c_leading, long long c_step, int batches) {
  const Matrix result = ColumnMajor(c, c_type, false, rows, columns, c_leading, c_step);
  Multiply({.batches = batches,
            .alpha = Scalar(alpha, result),
            .beta = Scalar(beta, result),
            .a = ColumnMajor(a, a_type, transposes_a, rows, depth, a_leading, a_step),
            .b = ColumnMajor(b, b_type, transposes_b, depth, columns, b_leading, b_step),
            .c = result,
            .d = result},
           handle->stream);
  return kSuccess;
}

int cublasGemmEx(Handle* handle, int transposes_a, int transposes_b, int rows, int columns,
                 int depth, const void* alpha, const void* a, int a_type, int a_leading,
                 const void* b, int b_type, int b_leading, const void* beta, void* c, int c_type,
                 int c_leading) {
  return cublasGemmStridedBatchedEx(handle, transposes_a, transposes_b, rows, columns, depth, alpha,
                                    a, a_type, a_leading, 0, b, b_type, b_leading, 0, beta, c,
                                    c_type, c_leading, 0, 1);
}

SIMULATOR_DESCRIPTOR(cublasLtMatrixLayout)
SIMULATOR_DESCRIPTOR(cublasLtMatmulDesc)
SIMULATOR_DESCRIPTOR(cublasLtMatmulPreference)

int cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }
int cublasLtDestroy(Handle* handle) { return cublasDestroy_v2(handle); }

int cublasLtMatmulPreferenceCreate(Descriptor** made) { return Return(made, new Descriptor); }

int cublasLtMatmulDescCreate(Descriptor** made, int compute_type, int scale_type) {
  return Return(made, new Descriptor{{kComputeType, compute_type}, {kScaleType, scale_type}});
}

int cublasLtMatrixLayoutCreate(Descriptor** made, int type, int64_t rows, int64_t columns,
                               int64_t leading) {
  return Return(
      made,
      new Descriptor{
          {kType, type}, {kRows, rows}, {kColumns, columns}, {kLeading, leading}, {kBatches, 1}});
}

// One algorithm, which needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* results, int* found) {
  std::memset(results, 0, kHeuristicBytes);
  return Return(found, 1);
}

int cublasLtMatmul(Handle*, Descriptor* descriptor, const void* alpha, const void* a,
                   Descriptor* a_layout, const void* b, Descriptor* b_layout, const void* beta,
                   const void* c, Descriptor* c_layout, void* d, Descriptor* d_layout, void*, void*,
                   size_t, CUstream stream) {
  Descriptor& how = *descriptor;
  const Matrix result = MatrixOf(d, *d_layout);
  Product product{.batches = (*d_layout)[kBatches],
                  .alpha = Scalar(alpha, result),
                  .beta = Scalar(beta, result),
                  .a = MatrixOf(a, *a_layout).TransposedIf(how[kTransposesA]),
                  .b = MatrixOf(b, *b_layout).TransposedIf(how[kTransposesB]),
                  .c = MatrixOf(c, *c_layout),
                  .d = result};
  const int64_t epilogue = how[kEpilogue];
  if (epilogue & ~(kPlain | kRelu | kAddsBias | kGelu | kKeepsAuxiliary)) {
    Die("the epilogue " + std::to_string(epilogue) + " is not simulated");
  }
  if (epilogue & kAddsBias) product.bias = how[kBias];
  if (epilogue & kRelu) product.activation = Product::Activation::kRelu;
  if (epilogue & kGelu) product.activation = Product::Activation::kGelu;
  if (epilogue & kKeepsAuxiliary) product.before_activation = how[kAuxiliary];
  Multiply(product, stream);
  return kSuccess;
}

}  // extern "C"
