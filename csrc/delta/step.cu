// Gated DeltaNet token by token, from the convolution to the gated norm. A block takes one value head of one sequence,
// and holds its matrix in registers, which it fills while the projection before it still runs.
#include "decode/overlap.cuh"
#include "delta/layer.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256, kTile = kDeltaStepRows, kBefore = kMaxTaps - 1;
static_assert(kTile == kThreads / 32 && 2 * kDeltaSize == kThreads);

// Eight lanes share four rows of the matrix, each the memory of one value.
struct Matrix {
  Vector<float> parts[4][4];

  static DEVICE int row(int r) { return threadIdx.x / 8 * 4 + r; }
  static DEVICE int column(int c) { return c * 32 + threadIdx.x % 8 * 4; }

  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(parts[i / 4][i % 4], row(i / 4), column(i % 4));
  }

  DEVICE void load(const DeltaParams& p, const float* from) {
    if (p.size == kDeltaSize && p.key_size == kDeltaSize)
      return each([&](auto& part, int r, int c) { part = load_fresh(from + r * kDeltaSize + c); });
    each([&](auto& part, int r, int c) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        part.words[i] = load_word_if(r < p.size && c + i < p.key_size, from + r * p.key_size + c + i);
    });
  }

  DEVICE void store(const DeltaParams& p, float* to) {
    if (p.size == kDeltaSize && p.key_size == kDeltaSize)
      return each([&](auto& part, int r, int c) { part.store(to + r * kDeltaSize + c); });
    each([&](auto& part, int r, int c) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (r < p.size && c + i < p.key_size) to[r * p.key_size + c + i] = part[i];
      }
    });
  }

  // The products of its rows with `vector`. Returns what scales that vector to unit length.
  DEVICE float multiply(const float* vector, float eps, float (&products)[4]) const {
    float squares = 0;
#pragma unroll
    for (int r = 0; r < 4; ++r) products[r] = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto four = Vector<float>::load(vector + column(c));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        squares += four[i] * four[i];
#pragma unroll
        for (int r = 0; r < 4; ++r) products[r] += parts[r][c][i] * four[i];
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) products[r] = lanes_sum<8>(products[r]);
    return rsqrtf(lanes_sum<8>(squares) + eps);
  }

  // Takes in one token, and puts its results in the place of its values.
  DEVICE void advance(const DeltaParams& p, float (&token)[4][kDeltaSize]) {
    const float beta = token[kGates][0], decay = token[kGates][1];
    const auto values = Vector<float>::load(token[kValues] + row(0));
    float products[4];
    const float unit = multiply(token[kKeys], p.l2_eps, products);
#pragma unroll
    for (int r = 0; r < 4; ++r) products[r] = beta * (values[r] - decay * unit * products[r]) * unit;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto key = Vector<float>::load(token[kKeys] + column(c));
#pragma unroll
      for (int i = 0; i < 16; ++i)
        parts[i / 4][c].words[i % 4] = __float_as_uint(parts[i / 4][c][i % 4] * decay + products[i / 4] * key[i % 4]);
    }
    const float scale = multiply(token[kQueries], p.l2_eps, products) * rsqrtf(p.key_size);
#pragma unroll
    for (int r = 0; r < 4; ++r) products[r] *= scale;
    __syncwarp();
    if (threadIdx.x % 8 == 0) Vector<float>::from(products).store(token[kValues] + row(0));
  }
};

struct Shared {
  float tokens[kTile][4][kDeltaSize];
  float filters[kMaxTaps][kGates][kDeltaSize];
  float latest[kBefore][4][kDeltaSize];  // each channel's inputs before the next place
  float z[kTile][kDeltaSize];
  float gain[kDeltaSize];
  Decay decay;
};

// Has L2 fetch the matrix of a later block, so that memory stays busy while this one computes.
DEVICE void prefetch_matrix(const DeltaParams& p, int block) {
  const int index = block / p.heads;
  if (!p.records || index >= p.sequences.count || !p.lengths[index]) return;
  const float* matrix = DeltaHead{p, block % p.heads}.matrix(p.slots[index * kSlotColumns + kSourceSlot]);
  for (int at = 32 * threadIdx.x; at < p.size * p.key_size; at += 32 * kThreads) prefetch_to_l2(matrix + at);
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    delta_step(const __grid_constant__ DeltaStepParams step) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const DeltaParams& p = step.delta;
  begin_overlap(step.overlap);
  const int index = blockIdx.x / p.heads;
  if (index >= Sequences{p.sequences}.count()) return wait_for_previous_kernel();
  const DeltaSequence sequence(p, index);
  if (!sequence.rows() || sequence.rows() > step.most_rows) return wait_for_previous_kernel();

  const DeltaHead head{p, int(blockIdx.x % p.heads)};
  const int channels = head.channels(), settled = sequence.length - p.drafts, missing_taps = kMaxTaps - p.taps;
  const int element = threadIdx.x % kDeltaSize, first_part = threadIdx.x / kDeltaSize;  // it has two of the channels
  Matrix matrix = {};
  const int source = sequence.start ? sequence.slots[kSourceSlot] : 0;
  if (sequence.start) matrix.load(p, head.matrix(source));
  // All loads start before any is used, so that their latencies overlap.
  const float* noted = head.noted(source);
  const uint32_t stored_place = load_word_if(sequence.start, &head.settled(source));
  const uint32_t gain = load_word_if(element < p.size, p.gain + element);
  uint32_t filters[2][kMaxTaps], latest[2][kBefore];
  const T* inputs[2];  // of its channels, in the sequence's first row
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int part = first_part + 2 * i;
    const bool exists = element < head.width(part);
    const float* filter = p.filters + head.first_column(part) + element;
    inputs[i] = head.input<T>(sequence.first_row, part, exists ? element : 0);
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      const bool used = exists && tap >= missing_taps;
      filters[i][tap] = load_word_if(used && part != kGates, filter + (tap - missing_taps) * head.convolved());
      if (tap < kBefore)
        latest[i][tap] = load_word_if(used && sequence.start,
                                      noted + (tap - kBefore) * channels + head.first_channel(part) + element);
    }
  }
  if (threadIdx.x == kDeltaSize + 1) shared.decay = head.decay();  // for itself
#pragma unroll
  for (int i = 0; i < 2 * kMaxTaps; ++i) {
    const int part = first_part + i % 2 * 2, tap = i / 2;
    if (part != kGates) shared.filters[tap][part][element] = __uint_as_float(filters[i % 2][tap]);
    if (tap < kBefore) shared.latest[tap][part][element] = __uint_as_float(latest[i % 2][tap]);
  }
  if (first_part) shared.gain[element] = __uint_as_float(gain);
  const int first =
      min(max(int(__uint_as_float(stored_place)), max(sequence.start - p.most_drafts, 0)), sequence.start);
  prefetch_matrix(p, blockIdx.x + step.wave);
  wait_for_previous_kernel();

  const int warp = warp_index(), lane = lane_index();
  for (int place = first; place < sequence.length;) {
    // A tile ends wherever the state may have to be kept.
    const int end = min(place < settled ? settled : sequence.length, (place / kPageTokens + 1) * kPageTokens);
    const int count = min(end - place, kTile);
    const bool has_result = warp < count && place + warp >= sequence.start;
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const int at = place + t;
      const int64_t row = max(at - sequence.start, 0);
      const T z = head.z<T>(sequence.first_row + row)[min(element, p.size - 1)];
      const T brought[] = {inputs[0][row * p.x_pitch], inputs[1][row * (first_part ? p.gate_pitch : p.x_pitch)]};
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int part = first_part + 2 * i, offset = (at - first) * channels + head.first_channel(part) + element;
        const uint32_t earlier = load_word_if(at < sequence.start && element < head.width(part), noted + offset);
        values[i] = at < sequence.start ? __uint_as_float(earlier) : float(brought[i]);
      }
      if (first_part) shared.z[t][element] = float(z) * sigmoid<T>(float(z));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int part = first_part + 2 * i;
        if (element >= head.width(part)) {
          shared.tokens[t][part][element] = 0;
          continue;
        }
        if (at >= settled)
          head.noted(sequence.slots[kOwnSlot])[(at - settled) * channels + head.first_channel(part) + element] =
              values[i];
        float sum = 0, later = values[i];
#pragma unroll
        for (int tap = kBefore; tap >= 0; --tap) {
          if (part != kGates) sum += later * shared.filters[tap][part][element];
          if (tap) {
            const float earlier = shared.latest[tap - 1][part][element];
            shared.latest[tap - 1][part][element] = later;
            later = earlier;
          }
        }
        shared.tokens[t][part][element] = part != kGates ? sum * sigmoid<T>(sum)
                                          : element      ? expf(shared.decay.log(values[i]))
                                                         : sigmoid<T>(values[i]);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; ++t) matrix.advance(p, shared.tokens[t]);
    __syncthreads();
    if (has_result) {
      const float* results = shared.tokens[warp][kValues];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) squares += results[lane + 32 * i] * results[lane + 32 * i];
      const float scale = rsqrtf(lanes_sum<32>(squares) / p.size + p.eps);
      T* out = head.out<T>(sequence.row_of(place + warp));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = lane + 32 * i;
        if (at < p.size) out[at] = T(results[at] * scale * shared.gain[at] * shared.z[warp][at]);
      }
    }
    place += count;
#pragma unroll 1
    for (int number = 0; p.records && number <= kSnapshots; ++number) {
      if (sequence.kept_place(p, number) != place) continue;
      const int slot = sequence.kept_slot(number);
      matrix.store(p, head.matrix(slot));
      for (int part = first_part; part < 4; part += 2) {
        for (int tap = missing_taps; tap < kBefore && element < head.width(part); ++tap)
          head.noted(slot)[(tap - kBefore) * channels + head.first_channel(part) + element] =
              shared.latest[tap][part][element];
      }
      if (threadIdx.x == 0) head.settled(slot) = place;
    }
    if (place < sequence.length) __syncthreads();
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "delta_step", +[](const DeltaStepParams& p, Queue& queue) {
        queue.launch(delta_step<T>, {int64_t(p.delta.sequences.count) * p.delta.heads, kThreads, sizeof(Shared)}, p);
      });
});

}  // namespace
}  // namespace warpnet
