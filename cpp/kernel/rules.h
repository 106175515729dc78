// The optimizers. A rule advances its moments and returns the direction to descend along. Its
// fields are its coefficients, in the order that jaxoffload/kernel/rules.py computes them.
#pragma once

#include "kernel/vector.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

template <bool kNesterov>
struct Adam {
  static constexpr const char* kName = kNesterov ? "nadam" : "adam";
  static constexpr int kMoments = 2;
  Floats b1, one_minus_b1, b2, one_minus_b2;
  Floats mu_weight, grad_weight, nu_weight;  // Bias corrections; grad_weight is Nesterov's.
  Floats eps_root, eps;

  Floats operator()(Floats grad, Floats* moments) const {
    const Floats mu = moments[0] = Fma(b1, moments[0], one_minus_b1 * grad);
    const Floats nu = moments[1] = Fma(b2, moments[1], one_minus_b2 * (grad * grad));
    const Floats scale = 1 / (Sqrt(Fma(nu_weight, nu, eps_root)) + eps);
    return (kNesterov ? Fma(mu_weight, mu, grad_weight * grad) : mu_weight * mu) * scale;
  }
};

struct Lion {
  static constexpr char kName[] = "lion";
  static constexpr int kMoments = 1;
  Floats b1, one_minus_b1, b2, one_minus_b2;

  Floats operator()(Floats grad, Floats* moments) const {
    const Floats blend = Fma(b1, moments[0], one_minus_b1 * grad);
    moments[0] = Fma(b2, moments[0], one_minus_b2 * grad);
    return blend > 0 ? Splat(1) : blend < 0 ? Splat(-1) : blend;
  }
};

struct Adagrad {
  static constexpr char kName[] = "adagrad";
  static constexpr int kMoments = 1;
  Floats eps;

  Floats operator()(Floats grad, Floats* moments) const {
    const Floats sum = moments[0] = Fma(grad, grad, moments[0]);
    return grad * (sum > 0 ? 1 / Sqrt(sum + eps) : Floats{});
  }
};

template <typename...>
struct RuleList {};

using Rules = RuleList<Adam<false>, Adam<true>, Lion, Adagrad>;

}  // namespace jaxoffload::JAXOFFLOAD_ISA
