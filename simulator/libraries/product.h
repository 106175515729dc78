// A batch of matrix products, on the CPU. Float32 is not rounded to TF32.
#pragma once

#include <cuda.h>

#include "card/memory.h"
#include "libraries/elements.h"

namespace simulator {

// The steps count elements.
struct Matrix {
  Matrix TransposedIf(bool is_transposed) const;

  Address address;
  Float type;
  int64_t rows, columns, row_step, column_step, batch_step;
};

// D = activation(alpha A B + beta C + bias).
struct Product {
  enum class Activation { kNone, kRelu, kGelu };

  int64_t batches;
  double alpha, beta;
  Matrix a, b, c, d;
  Address bias = 0;  // One for each row of D.
  Activation activation = Activation::kNone;
  Address before_activation = 0;  // Where to keep those values, laid out as D is.
};

void Multiply(const Product& product, CUstream stream);

}  // namespace simulator
