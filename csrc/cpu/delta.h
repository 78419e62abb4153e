// Gated DeltaNet, token by token, and attention's output gate. warpnet/core/recurrence.py describes the state.
#pragma once

#include "cpu/activation.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

constexpr long kMaxDeltaSize = 128, kDeltaChunk = 32, kMaxTaps = 4;
constexpr long kOwnSlot = 0, kSourceSlot = 1, kFirstSnapshot = 2, kSlotColumns = 6;
constexpr long kDeltaRoom = 3 * kMaxDeltaSize + 16;  // for a token's query, key, value, `b` and `a`
constexpr long kDeltaMatrix = kMaxDeltaSize * kMaxDeltaSize;
constexpr long kDeltaScratch = kDeltaMatrix + (2 * kDeltaChunk + 2 * kMaxTaps) * kDeltaRoom;

// One value head of one sequence. The rows of its matrix do not meet one another, so each lane is a row.
class DeltaHead {
 public:
  DeltaHead(const DeltaParams& p, long sequence, long head, float* scratch)
      : p_(p),
        sequence_(sequence),
        head_(head),
        size_(p.size),
        key_size_(p.key_size),
        channels_(2 * key_size_ + size_ + 2),
        before_(p.taps - 1),
        rows_(rows_of(p.sequences, sequence, p.rows)),
        length_(p.pool.bytes ? integer(p.lengths, sequence) : rows_.count),
        start_(length_ - rows_.count),
        matrix_(scratch),
        filters_(matrix_ + kDeltaMatrix),
        inputs_(filters_ + kMaxTaps * kDeltaRoom),
        mixed_(inputs_ + (kDeltaChunk + kMaxTaps) * kDeltaRoom) {}

  void run() {
    if (length_ == 0 || rows_.count == 0) return;
    std::memset(matrix_, 0, round_up(size_, kLanes) * kMaxDeltaSize * sizeof(float));
    for (long tap = 0; tap < p_.taps; ++tap) {
      read_convolved(p_.filters, tap * convolved(), filters_ + tap * kDeltaRoom);
    }
    if (p_.pool.bytes && start_) resume();
    for (long place = first_; place < length_;) {
      const long stop = next_stop(place);
      keep(place);
      take(place, stop);
      place = stop;
    }
    keep(length_);
  }

 private:
  long convolved() const { return 2 * p_.key_count * key_size_ + p_.count * size_; }
  long slot_column(long column) const { return integer(p_.slots, sequence_ * kSlotColumns + column); }
  long noted_floats() const { return (before_ + p_.most_drafts) * channels_; }

  float* record(long slot) const {
    return (float*)p_.pool.bytes + ((slot * p_.layers + p_.layer) * p_.count + head_) * p_.record_size;
  }

  // Calls `body(place, slot)` for each place at which the state goes to a slot.
  template <class Body>
  void for_each_target(const Body& body) const {
    if (!p_.pool.bytes) return;
    body(length_ - p_.drafts, slot_column(kOwnSlot));
    for (long i = kFirstSnapshot; i < kSlotColumns; i += 2) body(slot_column(i), slot_column(i + 1));
  }

  long next_stop(long place) const {
    long stop = least(place + kDeltaChunk, length_);
    for_each_target([&](long target, long) { stop = target > place ? least(stop, target) : stop; });
    return stop;
  }

  // The head's query, key and value, from a row that has every head's.
  void read_convolved(Data from, long start, float* out) const {
    const long key_head = p_.tiled ? head_ % p_.key_count : head_ / (p_.count / p_.key_count);
    const long keys = p_.key_count * key_size_;
    copy(from, start + key_head * key_size_, floats(out), 0, key_size_);
    copy(from, start + keys + key_head * key_size_, floats(out), key_size_, key_size_);
    copy(from, start + 2 * keys + head_ * size_, floats(out), 2 * key_size_, size_);
  }

  void read_inputs(long place, float* out) const {
    if (place < start_) {
      if (noted_) std::memcpy(out, noted_ + (place - first_ + before_) * channels_, channels_ * sizeof(float));
      if (!noted_) std::memset(out, 0, channels_ * sizeof(float));
      return;
    }
    const long row = rows_.first + place - start_, b = p_.steps.first + row * p_.steps.stride + head_;
    read_convolved(p_.x.data, row * p_.x.stride, out);
    out[channels_ - 2] = element(p_.steps.data, b);
    out[channels_ - 1] = element(p_.steps.data, b + p_.count);
  }

  // Goes back to the settled place. The noted inputs are copied, since their record may be written before the end.
  void resume() {
    float* source = record(slot_column(kSourceSlot));
    const float *noted = source + size_ * key_size_, settled = noted[noted_floats()];
    const long earliest = most(start_ - p_.most_drafts, 0);
    first_ = settled >= start_ ? start_ : settled > earliest ? long(settled) : earliest;
    noted_ = (float*)std::memcpy(matrix_ + kDeltaScratch, noted, noted_floats() * sizeof(float));
    transpose_matrix(source, true);
  }

  void keep(long place) {
    for_each_target([&](long target, long slot) {
      if (target != place || place == 0) return;
      transpose_matrix(record(slot), false);
      float* noted = record(slot) + size_ * key_size_;
      for (long i = 0; i < before_ + least(p_.drafts, length_ - place); ++i) {
        read_inputs(place - before_ + i, noted + i * channels_);
      }
      noted[noted_floats()] = place;
    });
  }

  // Moves the matrix from or to a record.
  void transpose_matrix(float* stored, bool loading) {
    for (long row = 0; row < size_; row += kLanes) {
      for (long k = 0; k < key_size_; k += kLanes) {
        Floats square[kLanes] = {};
        float* own = matrix_ + row * kMaxDeltaSize + k * kLanes;
        const long live = least(kLanes, size_ - row), left = key_size_ - k;
        if (loading) {
          for (long i = 0; i < live; ++i) square[i] = load(floats(stored), (row + i) * key_size_ + k, left);
          transpose_square((float*)square, kLanes, own, kLanes);
        } else {
          transpose_square(own, kLanes, (float*)square, kLanes);
          for (long i = 0; i < live; ++i) store(floats(stored), (row + i) * key_size_ + k, left, square[i]);
        }
      }
    }
  }

  // A token's query, key and value after the convolution, and then its `beta` and its decay.
  void mix(const float* inputs, float* out) const {
    const long width = channels_ - 2;
    for (long i = 0; i < width; i += kLanes) {
      Floats total{};
      for (long tap = 0; tap < p_.taps; ++tap) {
        const long index = tap * kDeltaRoom + i;
        total = multiply_add(load(floats(inputs), index, width - i), load(floats(filters_), index, width - i), total);
      }
      write(out + i, times_sigmoid(total, total));
    }
    // An RMS norm with this eps is the L2 norm, times the square root of the size.
    const Norm norm{NormKind::kRms, p_.l2_eps / key_size_};
    normalize_row(out, key_size_, norm, 1.0f / key_size_);
    normalize_row(out + key_size_, key_size_, norm, 1 / __builtin_sqrtf(key_size_));
    const float b = inputs[before_ * kDeltaRoom + width], a = inputs[before_ * kDeltaRoom + width + 1];
    const float step = a + element(p_.step_bias, head_);
    const float softplus = step > 20 ? step : __builtin_log1pf(__builtin_expf(step));
    out[width] = 1 / (1 + __builtin_expf(-b));
    out[width + 1] = __builtin_expf(-__builtin_expf(element(p_.log_rates, head_)) * softplus);
  }

  // Takes tokens into a vector of the matrix's rows. Each result replaces its value.
  void recur(long row, long count) {
    constexpr int kChains = 4;  // sums that do not wait for one another
    Floats* columns = (Floats*)(matrix_ + row * kMaxDeltaSize);
    const long size = key_size_;
    const auto sum_over_columns = [&](const auto& term) {
      Floats sums[kChains] = {};
      long i = 0;
      for (; i + kChains <= size; i += kChains) {
        WARPNET_UNROLL
        for (int c = 0; c < kChains; ++c) sums[c] = term(i + c, sums[c]);
      }
      for (; i < size; ++i) sums[0] = term(i, sums[0]);
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };
    for (float* token = mixed_; count > 0; --count, token += kDeltaRoom) {
      const float *query = token, *key = token + size;
      const Floats beta = splat(token[channels_ - 2]), decay = splat(token[channels_ - 1]);
      const Floats recalled =
          sum_over_columns([&](long i, Floats sum) { return multiply_add(columns[i], splat(key[i]), sum); });
      const Floats correction = beta * (load(floats(token), 2 * size + row, size_ - row) - decay * recalled);
      const Floats result = sum_over_columns([&](long i, Floats sum) {
        const Floats column = columns[i] = multiply_add(correction, splat(key[i]), columns[i] * decay);
        return multiply_add(column, splat(query[i]), sum);
      });
      store(floats(token), 2 * size + row, size_ - row, result);
    }
  }

  void take(long begin, long end) {
    for (long i = 0; i < before_ + end - begin; ++i) read_inputs(begin - before_ + i, inputs_ + i * kDeltaRoom);
    for (long i = 0; i < end - begin; ++i) mix(inputs_ + i * kDeltaRoom, mixed_ + i * kDeltaRoom);
    for (long row = 0; row < size_; row += kLanes) recur(row, end - begin);
    for (long place = most(begin, start_); place < end; ++place) {
      float* result = mixed_ + (place - begin) * kDeltaRoom + 2 * key_size_;
      const long row = rows_.first + place - start_, gates = row * p_.x.stride + convolved() + head_ * size_;
      normalize_row(result, size_, p_.norm);
      for (long i = 0; i < size_; i += kLanes) {
        const Floats z = load(p_.x.data, gates + i, size_ - i), y = load(floats(result), i, size_ - i);
        store(p_.out, (row * p_.count + head_) * size_ + i, size_ - i, times_sigmoid(y * z, z));
      }
    }
  }

  const DeltaParams& p_;
  const long sequence_, head_, size_, key_size_, channels_, before_;
  const Rows rows_;
  const long length_, start_;  // `start_` is the place of its first row
  long first_ = 0;             // the place that the matrix starts from
  float *const matrix_, *const filters_, *const inputs_, *const mixed_;
  const float* noted_ = nullptr;  // the inputs from `before_` places before `first_` on
};

void gated_delta(const DeltaParams& p, Team& team) {
  check_sequences(p.sequences, p.rows);
  const long sequences = live_count(p.sequences);
  for (long sequence = 0; p.pool.bytes && sequence < sequences; ++sequence) {
    const long length = integer(p.lengths, sequence), count = rows_of(p.sequences, sequence, p.rows).count;
    if (length == 0 || count == 0) continue;
    const auto column = [&](long i) { return integer(p.slots, sequence * kSlotColumns + i); };
    check_within("a sequence's new rows", count, length + 1);
    check_within("slot", column(kOwnSlot), p.pool_slots);
    if (length > count) check_within("slot", column(kSourceSlot), p.pool_slots);
    for (long i = kFirstSnapshot; i < kSlotColumns; i += 2) {
      if (column(i)) check_within("slot", column(i + 1), p.pool_slots);
    }
  }
  std::memset(p.out.bytes, 0, p.rows * p.count * p.size * bytes_of(p.out.type));  // for rows in no sequence
  team.reserve(0, kDeltaScratch + (kMaxTaps + p.most_drafts) * kDeltaRoom);
  const long cost = (4 * p.rows / most(sequences, 1) + kRowCost) * p.size * p.key_size;
  for_each(team, sequences * p.count, cost,
           [&](long item, float* scratch) { DeltaHead(p, item / p.count, item % p.count, scratch).run(); });
}

// Without `mixed` it drops the gates, and with it applies them.
void gates(const GatesParams& p, Team& team) {
  const long size = p.heads.size, count = p.heads.count, kv_width = 2 * p.heads.kv_count * size;
  for_each(team, p.rows, kRowCost * count * size, [&](long row, float*) {
    const long from = row * (2 * count * size + kv_width), to = row * (count * size + (p.mixed.bytes ? 0 : kv_width));
    for (long first = 0; first < count * size; first += size) {
      if (!p.mixed.bytes) copy(p.projected, from + 2 * first, p.out, to + first, size);
      for (long i = 0; p.mixed.bytes && i < size; i += kLanes) {
        const Floats gate = load(p.projected, from + 2 * first + size + i, size - i);
        store(p.out, to + first + i, size - i, times_sigmoid(load(p.mixed, to + first + i, size - i), gate));
      }
    }
    if (!p.mixed.bytes) copy(p.projected, from + 2 * count * size, p.out, to + count * size, kv_width);
  });
}

}  // namespace
}  // namespace warpnet::cpu
