// Linear layers, with their norm.
#pragma once

#include "cpu/product.h"

namespace warpnet::cpu {
namespace {

// A row of `x` as a weight multiplies it.
void read_normalized(Data x, long row, const Norm& norm, const Matrix& weight, float* out) {
  copy(x, row * weight.columns, floats(out), 0, weight.columns);
  if (norm.kind == NormKind::kNone) return;
  normalize_row(out, weight.columns, norm);
  round_all(out, weight.columns, weight.type);
}

void linear(const LinearParams& p, Team& team) {
  const long outputs = p.gated ? p.weight.rows / 2 : p.weight.rows;
  Product product{p.weight, outputs, outputs, p.gated, false, p.activation, p.bias, p.residual, p.out};
  if (p.x.type == Type::kFloat32 && p.pre_norm.kind == NormKind::kNone) product.rows = (const float*)p.x.bytes;
  const Span all{0, p.rows, 0, 0};
  multiply_spans(product, &all, 1, team, [&](const Span&, long row, float* values) {
    read_normalized(p.x, row, p.pre_norm, p.weight, values);
  });
}

}  // namespace
}  // namespace warpnet::cpu
