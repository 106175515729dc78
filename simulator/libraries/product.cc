#include "libraries/product.h"

#include <algorithm>
#include <vector>

#include "card/meter.h"
#include "card/settings.h"
#include "card/stream.h"

namespace simulator {
namespace {

// For the roofline: a small product leaves some of the card's processors without a tile.
constexpr double kTile = 64, kProcessors = 128;
constexpr int64_t kCachedRows = 128;

// Calls `visit(place, index)` for each element. The indices run down one column after another.
template <typename Visit>
void ForEachElement(const Matrix& matrix, int64_t batch, Visit visit) {
  const auto [address, type, rows, columns, row_step, column_step, batch_step] = matrix;
  if (!rows || !columns) return;
  const size_t size = SizeOf(type);
  const int64_t extent = (rows - 1) * row_step + (columns - 1) * column_step + 1;
  char* const begin = Bytes(address + batch * batch_step * size, extent * size);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t i = 0; i < rows; ++i) {
      visit(begin + (i * row_step + j * column_step) * size, j * rows + i);
    }
  }
}

template <typename Number>
std::vector<Number> Read(const Matrix& matrix, int64_t batch) {
  std::vector<Number> values(matrix.rows * matrix.columns);
  ForEachElement(matrix, batch,
                 [&](char* place, int64_t i) { values[i] = Load<Number>(place, matrix.type); });
  return values;
}

template <typename Number>
void Write(const Matrix& matrix, int64_t batch, const std::vector<Number>& values) {
  ForEachElement(matrix, batch,
                 [&](char* place, int64_t i) { Store(place, matrix.type, values[i]); });
}

// Each element's terms are added in one order, whatever the shapes are.
template <typename Number>
std::vector<Number> Sums(const Product& product, int64_t batch) {
  const int64_t rows = product.d.rows, columns = product.d.columns, depth = product.a.columns;
  const std::vector<Number> a = Read<Number>(product.a, batch), b = Read<Number>(product.b, batch);
  std::vector<Number> sums(rows * columns);
  for (int64_t top = 0; top < rows; top += kCachedRows) {
    const int64_t height = std::min(kCachedRows, rows - top);
    for (int64_t j = 0; j < columns; ++j) {
      Number* __restrict const sum = &sums[j * rows + top];
      for (int64_t k = 0; k < depth; ++k) {
        const Number* __restrict const column = &a[k * rows + top];
        const Number factor = b[j * depth + k];
        for (int64_t i = 0; i < height; ++i) sum[i] = std::fma(column[i], factor, sum[i]);
      }
    }
  }
  return sums;
}

template <typename Number>
Number Activate(Number x, Product::Activation activation) {
  if (activation == Product::Activation::kRelu) return std::max<Number>(x, 0);
  return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

template <typename Number>
void Compute(const Product& product, int64_t batch) {
  std::vector<Number> values = Sums<Number>(product, batch);
  for (Number& value : values) value *= static_cast<Number>(product.alpha);
  if (const Number beta = product.beta) {
    const std::vector<Number> c = Read<Number>(product.c, batch);
    for (size_t i = 0; i < values.size(); ++i) values[i] += beta * c[i];
  }
  if (product.bias) {
    const auto bias = Read<Number>({product.bias, product.d.type, product.d.rows, 1, 1, 0, 0}, 0);
    for (size_t i = 0; i < values.size(); ++i) values[i] += bias[i % bias.size()];
  }
  if (product.before_activation) {
    Matrix kept = product.d;
    kept.address = product.before_activation;
    Write(kept, batch, values);
  }
  if (product.activation != Product::Activation::kNone) {
    for (Number& value : values) value = Activate(value, product.activation);
  }
  Write(product.d, batch, values);
}

double ChargeProduct(const Product& product) {
  const auto [a, b, d] = std::tie(product.a, product.b, product.d);
  const double batches = product.batches;
  const auto bytes = [&](const Matrix& x) { return batches * x.rows * x.columns * SizeOf(x.type); };
  const double flops = 2 * batches * d.rows * d.columns * a.columns;
  const double tiles = batches * std::ceil(d.rows / kTile) * std::ceil(d.columns / kTile);
  const bool is_narrow = SizeOf(a.type) == 2;
  const double rate =
      std::min(tiles / kProcessors, 1.0) * (is_narrow ? kLibraryFlops : kFloat32Flops);
  Count(Counter::products);
  Count(is_narrow ? Counter::flops_16 : Counter::flops_32, flops);
  std::string name = is_narrow ? "product" : "float32 product";
  for (const int64_t size : {product.batches, d.rows, d.columns, a.columns}) {
    name.append(1, ' ').append(std::to_string(size));
  }
  return Charge(name, Counter::seconds_products,
                bytes(a) + bytes(b) + bytes(d) * (product.beta ? 2 : 1), flops / rate);
}

}  // namespace

Matrix Matrix::TransposedIf(bool is_transposed) const {
  if (!is_transposed) return *this;
  return {address, type, columns, rows, column_step, row_step, batch_step};
}

void Multiply(const Product& product, CUstream stream) {
  Enqueue(stream, [product, seconds = ChargeProduct(product), skips = settings().skips != 0] {
    Spend(seconds);
    if (skips) return;
    const auto compute = product.d.type == Float::kDouble ? Compute<double> : Compute<float>;
    for (int64_t batch = 0; batch < product.batches; ++batch) compute(product, batch);
  });
}

}  // namespace simulator
