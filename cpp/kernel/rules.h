// The optimizers. A rule advances its moments and returns the direction to descend along. Its
// fields are its coefficients, in the order that jaxoffload/kernel/rules.py computes them.
#pragma once

#include "kernel/vector.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

struct Direction {
  Floats now;
  Floats next;  // A forecast of the next step's, should its gradient equal this one's.
};

template <bool kNesterov>
struct Adam {
  static constexpr const char* kName = kNesterov ? "nadam" : "adam";
  static constexpr int kMoments = 2;
  Floats b1, one_minus_b1, b2, one_minus_b2;
  Floats mu_weight, grad_weight, nu_weight;  // Bias corrections; grad_weight is Nesterov's.
  Floats eps_root, eps;

  Direction operator()(Floats grad, Floats* moments) const {
    const Floats mu = moments[0] = Fma(b1, moments[0], one_minus_b1 * grad);
    const Floats nu = moments[1] = Fma(b2, moments[1], one_minus_b2 * (grad * grad));
    const Floats scale = 1 / (Sqrt(Fma(nu_weight, nu, eps_root)) + eps);
    const auto along = [&](Floats m) {
      return (kNesterov ? Fma(mu_weight, m, grad_weight * grad) : mu_weight * m) * scale;
    };
    return {along(mu), along(Fma(b1, mu, one_minus_b1 * grad))};  // nu hardly moves in one step.
  }
};

struct Lion {
  static constexpr char kName[] = "lion";
  static constexpr int kMoments = 1;
  Floats b1, one_minus_b1, b2, one_minus_b2;

  Direction operator()(Floats grad, Floats* moments) const {
    const auto along = [&](Floats mu) {
      const Floats blend = Fma(b1, mu, one_minus_b1 * grad);
      return blend > 0 ? Splat(1) : blend < 0 ? Splat(-1) : blend;
    };
    const Floats before = moments[0];
    moments[0] = Fma(b2, before, one_minus_b2 * grad);
    return {along(before), along(moments[0])};
  }
};

struct Adagrad {
  static constexpr char kName[] = "adagrad";
  static constexpr int kMoments = 1;
  Floats eps;

  Direction operator()(Floats grad, Floats* moments) const {
    const Floats sum = moments[0] = Fma(grad, grad, moments[0]);
    const Floats direction = grad * (sum > 0 ? 1 / Sqrt(sum + eps) : Floats{});
    return {direction, direction};
  }
};

template <typename...>
struct RuleList {};

using Rules = RuleList<Adam<false>, Adam<true>, Lion, Adagrad>;

}  // namespace jaxoffload::JAXOFFLOAD_ISA
