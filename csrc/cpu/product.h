// The matrix product under linear layers, experts and convolutions.
//
// First the input's rows are *prepared* for the method that suits their number. Then threads share the blocks of
// outputs.
#pragma once

#include "cpu/amx_products.h"
#include "cpu/byte_products.h"
#include "cpu/endings.h"
#include "cpu/float_products.h"

namespace warpnet::cpu {
namespace {

// More rows than these fill enough of a panel to be faster there.
constexpr long kMostFloatVectors = kLanes == 8 ? 6 : 4 * kLanes, kMostIntegerVectors = kByteDots ? 8 : 3;
constexpr long kMostLooseRows = kLanes == 8 ? 3 : 0;
constexpr long kMostStreamedVectors = 4, kPieceWeights = 1 << 20;
constexpr long kPartFloats = 1 << 17;          // of the panels that meet each block: they stay in the L2 cache
constexpr long kCachedWeightBytes = 12 << 20;  // which stay in the L3 cache
constexpr long kMostPartRows = 8 * 48;
constexpr long kSlabFloats = 1 << 20, kSlabParts = 64;  // prepared at a time, which bounds the scratch

// Writes a row of the input as floats. There is room for a vector more.
struct Input {
  const void* context;
  void (*read)(const void* context, const Span& span, long row, float* values);
};

enum class Method { kFloatVectors, kIntegerVectors, kByteRows, kFloatPanels, kBfloatPanels, kIntegerPanels };

// Some of a span's rows, few enough to stay in the cache.
struct Part : Span {
  Method method;
  long input, row_floats;  // where its prepared rows start, and what each takes
  long first_vector;       // of the slab's vectors of tokens

  bool has_panels() const { return method >= Method::kFloatPanels; }
  // The last few rows stay vectors, where they would leave most of their lanes in a panel empty.
  long loose_rows() const {
    return method == Method::kFloatPanels && rows % kLanes <= kMostLooseRows ? rows % kLanes : 0;
  }
  long panel_rows() const { return has_panels() ? rows - loose_rows() : 0; }
  long width_at(long token) const { return least(kPanelTokens, round_up(panel_rows() - token, kLanes)); }
};

class Multiplication {
 public:
  Multiplication(const Product& product, Input input)
      : p_(product),
        input_(input),
        weight_(product.weight),
        layout_(weight_),
        room_(round_up(weight_.columns, kTileColumns)) {}

  void run(const Span* spans, long count, Team& team) {
    for (const Span* span = spans; span < spans + count; ++span) {
      Part part{*span, method_for(*span)};
      part.row_floats = row_floats(part.method);
      if (count == 1 && shares_rows(part, team.threads())) return share_rows(part, team);
      const long panels = most(least(kPartFloats / part.row_floats, kMostPartRows) / kPanelTokens, 2);
      const long step =
          round_up(ceil_div(span->rows, ceil_div(most(span->rows, 1), panels * kPanelTokens)), kPanelTokens);
      for (long done = 0; done < span->rows; done += step) {
        part.row = span->row + done;
        part.rows = least(step, span->rows - done);
        add(part);
        if (count_ == kSlabParts || floats_ >= kSlabFloats) run_slab(team);
      }
    }
    if (count_) run_slab(team);
  }

 private:
  Method method_for(const Span& span) const {
    const bool whole_bands = span.weight_row % kBandRows == 0 && !(p_.gated && p_.outputs % kBandRows);
    if (weight_.bits && weight_.format != Format::kFp8 && weight_.input_bits && whole_bands) {
      if (span.rows <= kMostIntegerVectors) return Method::kIntegerVectors;
      const bool amx = kAmx && layout_.block >= kSliceColumns;  // VNNI is faster on smaller blocks
      if ((kChains || amx) && weight_.input_bits <= 8) return Method::kByteRows;
      if (kIntegerPanels && weight_.input_bits <= kPanelBits) return Method::kIntegerPanels;
    }
    const bool is_bfloat16 = weight_.type == Type::kBfloat16 && !weight_.bits && weight_.columns % 2 == 0;
    const bool pairs = kBfloatDots && is_bfloat16 && has_fast_bfloat16();
    // A panel pays for its empty lanes. A vector pays about a quarter more for each row, to sum across its lanes.
    const long panel_cost = round_up(span.rows, kLanes) * (pairs ? 2 : 4);
    if (span.rows <= kMostFloatVectors && 5 * span.rows < panel_cost) return Method::kFloatVectors;
    return pairs ? Method::kBfloatPanels : Method::kFloatPanels;
  }

  long row_floats(Method method) const {
    if (method == Method::kIntegerVectors) return rounded_vector_floats(weight_);
    if (method == Method::kByteRows) return byte_row_floats(layout_);
    if (method == Method::kIntegerPanels) return layout_.token_floats();
    return method == Method::kBfloatPanels ? room_ / 2 : room_;
  }

  void add(Part part) {
    part.input = floats_;
    part.first_vector = vectors_;
    const bool whole_vectors = part.has_panels() || (kAmx && part.method == Method::kByteRows);
    floats_ += round_up((whole_vectors ? round_up(part.rows, kLanes) : part.rows) * part.row_floats, kLineWords);
    vectors_ += ceil_div(part.rows, kLanes);
    rows_ += part.rows;
    parts_[count_++] = part;
  }

  bool is_streamed(const Part& part) const {
    if (part.method == Method::kIntegerVectors) return true;
    return kStreams > 1 && part.method == Method::kFloatVectors && !weight_.bits && part.rows <= kMostStreamedVectors;
  }

  // The blocks that a thread takes at a time. Few rows wait for their weights, which come soonest in long runs, so
  // each thread then gets a few equal *pieces*.
  long piece_blocks(long blocks, long threads) const {
    const long at_once = most(kStreams >> p_.gated, 1);
    if (kStreams == 1 || rows_ > count_ * kPanelTokens) return 1;
    const long weights = count_ * blocks * kBlock * room_ << p_.gated;
    const long pieces = ceil_div(round_up(ceil_div(weights, kPieceWeights), threads), count_);
    return round_up(ceil_div(blocks, pieces), at_once);
  }

  void run_slab(Team& team) {
    const long blocks = ceil_div(p_.outputs, kBlock);
    float* inputs = team.reserve(floats_, 2 * kBlock * room_);
    for_each(team, vectors_, kRowCost * room_ * rows_ / vectors_, [&](long vector, float* scratch) {
      const Part* part = parts_ + count_ - 1;
      while (part->first_vector > vector) --part;
      prepare(*part, (vector - part->first_vector) * kLanes, scratch, inputs + part->input);
    });
    const long size = piece_blocks(blocks, team.threads()), pieces = ceil_div(blocks, size);
    for_each(team, count_ * pieces, rows_ / count_ * size * kBlock * room_, [&](long item, float* scratch) {
      const Part& part = parts_[item / pieces];
      const long start = item % pieces * size * kBlock;
      multiply_outputs(part, start, least(start + size * kBlock, p_.outputs), inputs + part.input, scratch);
    });
    count_ = floats_ = vectors_ = rows_ = 0;
  }

  // Weights that are not float32 are decoded for each part, which must have enough rows to repay that.
  long own_rows() const { return (weight_.data.type == Type::kFloat32 ? 2 : 4) * kPanelTokens; }

  bool shares_rows(const Part& all, long threads) const {
    const long band_bytes = weight_.bits ? weight_.band_bytes : kBlock * room_ * bytes_of(weight_.data.type);
    const bool in_cache = ceil_div(weight_.rows, kBlock) * band_bytes <= kCachedWeightBytes;
    return kLanes > 4 && in_cache && all.rows >= 3 * threads * own_rows();
  }

  // With many rows and small weights, each thread prepares parts for itself, which then never leave its cache.
  // The last parts are cut into pieces of outputs, so that the threads end together.
  void share_rows(const Part& all, Team& team) const {
    constexpr long kPieces = 2;
    const long step = own_rows(), parts = ceil_div(all.rows, step), whole = parts - team.threads();
    const long room = 2 * kBlock * room_, piece = round_up(ceil_div(p_.outputs, kPieces), kBlock);
    team.reserve(0, room + step * all.row_floats);
    for_each(team, whole + (parts - whole) * kPieces, step * room_ * piece, [&](long item, float* scratch) {
      const long done = (item < whole ? item : whole + (item - whole) / kPieces) * step;
      const long start = item < whole ? 0 : (item - whole) % kPieces * piece;
      Part part = all;
      part.row += done;
      part.rows = least(step, all.rows - done);
      for (long token = 0; token < part.rows; token += kLanes) prepare(part, token, scratch, scratch + room);
      multiply_outputs(part, start, item < whole ? p_.outputs : least(start + piece, p_.outputs), scratch + room,
                       scratch);
    });
  }

  void multiply_outputs(const Part& part, long start, long stop, const float* x, float* scratch) const {
    for (long first = is_streamed(part) ? multiply_streams(part, start, stop, x) : start; first < stop;
         first += kBlock) {
      if (part.method == Method::kByteRows) {
        multiply_byte_rows(part, first, x, scratch);
      } else {
        part.has_panels() ? multiply_panels(part, first, x, scratch) : multiply_few(part, first, x, scratch);
      }
    }
  }

  // A row of the input, in the order of the weight's columns and with zeros up to `room_`. It uses twice that room.
  void read_row_of(const Part& part, long token, float* out) const {
    const Data places = weight_.grouping.places;
    const long depth = weight_.columns;
    float* values = places.bytes ? out + room_ : out;
    input_.read(input_.context, part, part.row + token, values);
    for (long column = 0; places.bytes && column < depth; ++column) out[integer(places, column)] = values[column];
    std::memset(out + depth, 0, (room_ - depth) * sizeof(float));
  }

  // Whether a vector's worth of rows needs no copy. A panel's reads take whole vectors of rows, and whole tiles.
  bool reads_in_place(const Part& part, long token) const {
    if (!p_.rows || weight_.grouping.places.bytes) return false;
    if (part.method == Method::kByteRows) return weight_.columns % layout_.block == 0;
    return part.method != Method::kBfloatPanels && token + kLanes <= part.panel_rows() && weight_.columns == room_;
  }

  // Prepares a vector's worth of a part's rows, from `token` on.
  void prepare(const Part& part, long token, float* scratch, float* input) const {
    const long live = least(kLanes, part.rows - token), size = part.row_floats;
    const bool in_panel = token < part.panel_rows();
    const bool as_floats = !in_panel && (part.method == Method::kFloatVectors || part.method == Method::kFloatPanels);
    const bool in_place = reads_in_place(part, token);
    for (long i = 0; !in_place && i < live; ++i) {
      float* row = scratch + i * room_;
      read_row_of(part, token + i, row);
      if (as_floats) std::memcpy(input + (token + i) * size, row, size * sizeof(float));
      if (part.method == Method::kIntegerVectors) round_vector(weight_, row, input + (token + i) * size);
      if (part.method == Method::kBfloatPanels) copy(floats(row), 0, {(char*)row, Type::kBfloat16}, 0, room_);
    }
    const long stride = in_place ? weight_.columns : room_;
    const float* rows = in_place ? p_.rows + (part.row + token) * stride : scratch;
    if (part.method == Method::kByteRows) round_byte_rows(weight_, layout_, rows, stride, live, input + token * size);
    if (!in_panel) return;
    std::memset(scratch + live * room_, 0, (kLanes - live) * room_ * sizeof(float));
    const long lane = token % kPanelTokens, width = part.width_at(token - lane);
    float* panel = input + (token - lane) * size + lane;
    if (kIntegerPanels && part.method == Method::kIntegerPanels) {
      return round_tokens(layout_, rows, stride, panel, width);
    }
    for (long k = 0; k < size; k += kLanes) transpose_square(rows + k, stride, panel + k * width, width);
  }

  // A few rows, as in a decoder's step: the time goes to reading the weights. It takes the outputs from `start` to
  // `stop`, but for a last block of plain rows that is not whole, and returns where it ended.
  long multiply_streams(const Part& part, long start, long stop, const float* x) const {
    const bool integers = part.method == Method::kIntegerVectors;
    const long halves = 1 + p_.gated, at_once = ceil_div(kStreams, halves);
    const long blocks = integers ? ceil_div(stop - start, kBlock) : (stop - start) / kBlock;
    for (long i = 0, length = ceil_div(blocks, at_once); i < length; ++i) {
      alignas(64) float sums[most(kStreams, 2)][most(kMostStreamedVectors, kMostIntegerVectors) * kBlock];
      for (long done = 0; done < at_once * halves; done += kStreams) {
        Streams streams;
        for (long s = done; s < done + kStreams; ++s) {  // one that has run out repeats the first
          const long own = i + (s >> p_.gated) * length, block = own < blocks ? own : i;
          streams.rows[s - done] = part.weight_row + (s & p_.gated) * p_.outputs + start + block * kBlock;
          streams.sums[s - done] = sums[s];
        }
        if (integers) integer_vector_sums(weight_, streams, x, part.row_floats, part.rows);
        if (kStreams > 1 && !integers) float_stream_sums(weight_, streams, {x, part.rows, part.row_floats});
      }
      for (long s = 0, block = i; block < blocks; s += halves, block += length) {
        finish(p_, part, 0, part.rows, start + block * kBlock, sums[s], sums[s + p_.gated]);
      }
    }
    return start + blocks * kBlock;
  }

  // Rows of floats that are too few for a panel.
  void multiply_few(const Part& part, long first, const float* x, float* scratch) const {
    alignas(64) float sums[2][kMostFloatVectors * kBlock];
    for (long half = 0; half <= p_.gated; ++half) {
      const long row = part.weight_row + half * p_.outputs + first, count = least(kBlock, p_.outputs - first);
      float_vector_sums(weight_, row, count, {x, part.rows, part.row_floats}, scratch, sums[half]);
    }
    finish(p_, part, 0, part.rows, first, sums[0], sums[1]);
  }

  // Many rows: the time goes to arithmetic. A block of weights is decoded once for all of a part's panels.
  void multiply_panels(const Part& part, long first, const float* panels, float* scratch) const {
    const long count = least(kBlock, p_.outputs - first), depth = weight_.columns;
    const bool integers = kIntegerPanels && part.method == Method::kIntegerPanels;
    const bool pairs = kBfloatDots && part.method == Method::kBfloatPanels;
    const long rows[2] = {part.weight_row + first, part.weight_row + first + p_.outputs};
    Strided weights[2];
    for (long half = 0; half <= p_.gated; ++half, scratch += kBlock * room_) {
      if (integers) {
        unpack_band(weight_, layout_, rows[half] / kBandRows, scratch);
        weights[half].values = scratch;
      } else if (pairs) {
        weights[half] = {(const float*)weight_.data.bytes + rows[half] * depth / 2, count, depth / 2, depth / 2, 1};
      } else {
        weights[half] = float_rows(weight_, rows[half], count, scratch);
      }
    }
    alignas(64) float tiles[2][kBlock * kPanelTokens];
    const long panel_rows = part.panel_rows();
    for (long token = 0; token < panel_rows; token += kPanelTokens) {
      const float* panel = panels + token * part.row_floats;
      const long width = part.width_at(token), live = least(kPanelTokens, panel_rows - token);
      prefetch_results(p_, part, token, live, first);
      for (long half = 0; half <= p_.gated; ++half) {
        const long next = token == 0 ? rows[half] + kBlock : 0;  // the row from which to prefetch
        if (integers) {
          integer_panel_sums(weight_, layout_, weights[half].values, panel, width, next / kBandRows, tiles[half]);
        } else {
          const char* upcoming = weight_.data.bytes + next * depth * bytes_of(weight_.data.type);
          const auto sums_of = pairs ? float_panel_sums<kBfloatDots> : float_panel_sums<false>;
          sums_of(weights[half], panel, width, next && !weight_.bits ? (const float*)upcoming : nullptr, tiles[half]);
        }
      }
      finish_panel(p_, part, token, live, first, tiles[0], tiles[1], width);
    }
    const Vectors loose{panels + panel_rows * part.row_floats, part.loose_rows(), part.row_floats};
    if (loose.count == 0) return;
    alignas(64) float sums[2][kLanes * kBlock];
    for (long half = 0; half <= p_.gated; ++half) {
      plain_sums<Type::kFloat32>((const char*)weights[half].values, weights[half].row_stride, count, depth, loose,
                                 sums[half]);
    }
    finish(p_, part, panel_rows, loose.count, first, sums[0], sums[1]);
  }

  // As `multiply_panels`, for rows that are not transposed.
  void multiply_byte_rows(const Part& part, long first, const float* x, float* scratch) const {
    [[maybe_unused]] const AmxShapes shapes(layout_);
    NextBand upcoming[2];
    for (long half = 0; half <= p_.gated; ++half) {
      const long band = (part.weight_row + half * p_.outputs + first) / kBandRows;
      unpack_byte_band(weight_, layout_, band, scratch + half * kBlock * room_);
      upcoming[half] = {band_of(weight_, band + 1), band_of(weight_, band + 2)};
    }
    for (long token = 0; token < part.rows; token += kPanelTokens, x += kPanelTokens * part.row_floats) {
      alignas(64) float sums[2][kPanelTokens * kBlock];
      const long live = least(kPanelTokens, part.rows - token);
      prefetch_results(p_, part, token, live, first);
      for (long half = 0; half <= p_.gated; ++half) {
        byte_row_sums(weight_, layout_, scratch + half * kBlock * room_, x, live, upcoming[half], sums[half]);
      }
      finish(p_, part, token, live, first, sums[0], sums[1]);
    }
  }

  const Product& p_;
  const Input input_;
  const Matrix& weight_;
  const IntegerLayout layout_;
  const long room_;
  Part parts_[kSlabParts];
  long count_ = 0, floats_ = 0, vectors_ = 0, rows_ = 0;  // of the slab's parts
};

// `read_input(span, row, values)` is as in `Input`.
template <class Read>
void multiply_spans(const Product& product, const Span* spans, long count, Team& team, const Read& read_input) {
  const auto read = [](const void* context, const Span& span, long row, float* values) {
    (*static_cast<const Read*>(context))(span, row, values);
  };
  Multiplication(product, {&read_input, read}).run(spans, count, team);
}

}  // namespace
}  // namespace warpnet::cpu
