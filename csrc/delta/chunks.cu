// Gated DeltaNet on tensor cores, a *chunk* at a time: the rows that a sequence brings to one of its pages.
//
// Let S be the matrix before a chunk, left[i] how much of it is left at token i, and between[i, j] how much of what
// token j added. Token i adds outer(u[i], k[i]), and gives o[i]:
//
//   u[i] = beta[i] (v[i] - left[i] S k[i] - sum over j < i of between[i, j] (k[i] . k[j]) u[j])
//   o[i] = left[i] S q[i] + sum over j <= i of between[i, j] (q[i] . k[j]) u[j]
//
// delta_prepare does all that needs no S, for all chunks at once. It leaves v in `out`, and the two triangles of
// factors of u[j] in `mixing`, with the first one's diagonal blocks of 16 x 16 already solved. delta_scan then walks
// each sequence and replaces v by o, and delta_norm finishes the rows.
#include "common/fragment.cuh"
#include "delta/layer.cuh"

namespace warpnet {
namespace {

constexpr int kChunk = kPageTokens, kSize = kDeltaSize, kBefore = kMaxTaps - 1;
constexpr int kRowBytes = 2 * kSize, kTileBytes = kChunk * kRowBytes;
static_assert(kChunk == 64 && kSize == 128 && kDeltaStageBytes == 3 * kTileBytes + kChunk * sizeof(float2));

struct Chunk {
  int place, count;

  // The sequence's chunk of this number. Past the last, the count is not positive.
  DEVICE Chunk(const DeltaSequence& sequence, int number) {
    const int page = sequence.start / kChunk + number;
    place = max(page * kChunk, sequence.start);
    count = min((page + 1) * kChunk, sequence.length) - place;
  }
};

// Where piece `piece` of 16 bytes of a row lies in a tile, swizzled against bank conflicts.
DEVICE uint32_t tile_offset(int row, int piece) { return row * kRowBytes + (piece ^ row % 8) * 16; }

// The block of 16 x 16 at these block coordinates of a tile, as the left operand of mma.
DEVICE void load_left(uint32_t (&r)[4], uint32_t tile, int down, int across) {
  load_matrices(r, tile + tile_offset(16 * down + lane_index() % 16, 2 * across + lane_index() / 16));
}

// sums += left block^T
template <class T>
DEVICE void multiply_transposed(float (&sums)[8], const uint32_t (&left)[4], uint32_t tile, int down, int across) {
  const int lane = lane_index();
  uint32_t r[4];
  load_matrices(r, tile + tile_offset(16 * down + lane / 16 * 8 + lane % 8, 2 * across + lane / 8 % 2));
  mma<T>(sums, left, r[0], r[1]);
  mma<T>(sums + 4, left, r[2], r[3]);
}

// sums += left block
template <class T>
DEVICE void multiply(float (&sums)[8], const uint32_t (&left)[4], uint32_t tile, int down, int across) {
  uint32_t r[4];
  load_matrices_transposed(r, tile + tile_offset(16 * down + lane_index() % 16, 2 * across + lane_index() / 16));
  mma<T>(sums, left, r[0], r[1]);
  mma<T>(sums + 4, left, r[2], r[3]);
}

// ---- delta_prepare: a block takes one chunk of one key head, and of the value heads that share it ----

constexpr int kPrepareThreads = 128;

struct PrepareShared {
  uint4 tiles[2][kTileBytes / 16];       // the queries and the keys
  float logs[kDeltaMostShares][kChunk];  // of `left`, to base 2
  float betas[kDeltaMostShares][kChunk];
  float diagonals[4][16][20];
};

// One part of a head after the convolution and SiLU. A thread takes eight columns of eight rows.
template <class T>
DEVICE void convolve(const DeltaChunkParams& chunks, const DeltaHead& head, int part, const DeltaSequence& sequence,
                     const Chunk& chunk, PrepareShared& shared) {
  using V = Vector<T>;
  const DeltaParams& p = chunks.delta;
  const int piece = threadIdx.x % 16, first = threadIdx.x / 16 * 8, column = head.first_column(part) + 8 * piece;
  const int64_t row = sequence.row_of(chunk.place) + first;
  const T* x = static_cast<const T*>(p.x) + row * p.x_pitch + column;
  V inputs[kBefore + 8];
#pragma unroll
  for (int i = -kBefore; i < 8; ++i) {
    const bool brought = first + i < chunk.count && chunk.place + first + i >= sequence.start;
    inputs[kBefore + i] = brought ? V::load(x + int64_t(i) * p.x_pitch) : V{};
  }
  if (sequence.start && chunk.place + first - kBefore < sequence.start) {
    const float* noted = head.noted(sequence.slots[kSourceSlot]) + head.first_channel(part) + 8 * piece;
#pragma unroll
    for (int i = -kBefore; i < 0; ++i) {
      const int back = chunk.place + first + i - sequence.start;
      if (back >= 0 || back <= -p.taps) continue;
      typename V::Floats values;
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] = noted[back * head.channels() + c];
      inputs[kBefore + i] = V::from(values);
    }
  }
  Vector<float> filters[kMaxTaps][2];
#pragma unroll
  for (int i = 0; i < 2 * kMaxTaps; ++i) {
    const int tap = i / 2 - (kMaxTaps - p.taps);
    filters[i / 2][i % 2] =
        tap < 0 ? Vector<float>{} : Vector<float>::load(p.filters + tap * head.convolved() + column + i % 2 * 4);
  }
  const int pitch = part == kValues ? p.heads * kSize : 2 * p.key_heads * kSize;
  T* out = (part == kValues ? head.out<T>(row) + 8 * piece
                            : static_cast<T*>(chunks.queries_and_keys) + row * pitch + column);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    typename V::Floats values;
    float squares = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kMaxTaps; ++tap) sum += inputs[i + tap][c] * filters[tap][c / 4][c % 4];
      values[c] = sum * sigmoid<T>(sum);
      squares += values[c] * values[c];
    }
    if (part != kValues) {
      const float unit = rsqrtf(lanes_sum<16>(squares) + p.l2_eps);
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] *= unit;
    }
    const V result = V::from(values);
    if (part != kValues) result.store(reinterpret_cast<T*>(shared.tiles[part]) + tile_offset(first + i, piece) / 2);
    if (first + i < chunk.count) result.store(out + i * pitch);
  }
}

// A warp's work: the gates of one head. `decays` gets each token's `left`, and its `between` from the chunk's end.
template <class T>
DEVICE void sum_decays(const DeltaChunkParams& chunks, const DeltaHead& head, int64_t row, int count, float* logs,
                       float* betas) {
  const int first = 2 * lane_index();
  float own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool live = first + i < count;
    own[i] = live ? kLog2E * head.log_decay(float(*head.input<T>(row + first + i, kGates, 1))) : 0;
    betas[first + i] = live ? sigmoid<T>(float(*head.input<T>(row + first + i, kGates, 0))) : 0;
  }
  float sum = own[0] + own[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, sum, 1), total = __shfl_sync(kAllLanes, sum, 31);
  float2* decays = reinterpret_cast<float2*>(chunks.decays) + head.index * int64_t(chunks.delta.rows) + row;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float log = logs[first + i] = i ? sum : own[0] + (first ? before : 0);
    if (first + i < count) decays[first + i] = {fast_exp2(log), fast_exp2(fminf(total - log, 0))};
  }
}

// A warp's 16 rows of one head's two triangles, from the products of keys and of queries with the keys.
template <class T>
DEVICE void write_mixing(const float (&products)[2][4][8], const float* logs, const float* betas,
                         float (&diagonal)[16][20], T* out, int pitch, int rows) {
  const int warp = warp_index(), lane = lane_index(), row = 16 * warp + lane / 4;
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b > warp) break;
    float of_keys[8], of_queries[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int to = row + 8 * half_of(i), from = 16 * b + 2 * (lane % 4) + column_of(i);
      const float between = from <= to ? fast_exp2(fminf(logs[to] - logs[from], 0)) : 0;
      of_keys[i] = -between * products[kKeys][b][i];
      of_queries[i] = between * products[kQueries][b][i];
      if (b == warp) diagonal[to % 16][from % 16] = of_keys[i] * betas[to];
    }
    uint32_t packed[4];
    pack_all<T>(packed, of_queries);
    store_fragment<16, true>(packed, out + kChunk + 16 * b, pitch, rows, 16);
    pack_all<T>(packed, of_keys);
    if (b < warp) store_fragment<16, true>(packed, out + 16 * b, pitch, rows, 16);
  }
  __syncwarp();
  float solved[16];  // a column of the diagonal block's solution, by forward substitution
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    solved[i] = i == lane ? betas[16 * warp + i] : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) solved[i] += diagonal[i][j] * solved[j];
    if (lane < 16 && i < rows) out[i * pitch + 16 * warp + lane] = T(solved[i]);
  }
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(kPrepareThreads, 3) delta_prepare(const __grid_constant__ DeltaChunkParams chunks) {
  __shared__ PrepareShared shared;
  const DeltaParams& p = chunks.delta;
  const Sequences sequences{p.sequences};
  const int warp = warp_index(), shares = p.heads / p.key_heads;
  wait_for_previous_kernel();
  // Sequence i numbers its chunks from first_number(i), which leaves room for them wherever its pages begin.
  const auto first_number = [&](int i) { return sequences[i].start / kChunk + 2 * i; };
  const int live = sequences.count();
  for (int item = blockIdx.x; item < (p.rows / kChunk + 2 * live) * p.key_heads; item += gridDim.x) {
    const int number = item / p.key_heads, key_head = item % p.key_heads;
    int index = -1;
    for (int first = 0; first < live; first += kPrepareThreads)
      index += __syncthreads_count(first + int(threadIdx.x) < live && first_number(first + threadIdx.x) <= number);
    if (index < 0) continue;
    const DeltaSequence sequence(p, index);
    const Chunk chunk(sequence, number - first_number(index));
    if (sequence.rows() <= kDeltaStepRows || chunk.count <= 0) continue;

    const int64_t row = sequence.row_of(chunk.place);
    const auto head_of = [&](int share) {
      return DeltaHead{p, p.tiled ? share * p.key_heads + key_head : key_head * shares + share};
    };
    for (int share = warp; share < shares; share += 4)
      sum_decays<T>(chunks, head_of(share), row, chunk.count, shared.logs[share], shared.betas[share]);
#pragma unroll 1
    for (int i = 0; i < kValues + shares; ++i)
      convolve<T>(chunks, head_of(max(i - kValues, 0)), min(i, int(kValues)), sequence, chunk, shared);
    __syncthreads();

    const uint32_t tiles = shared_address(shared.tiles);
    float products[2][4][8] = {};
#pragma unroll 1
    for (int across = 0; across < kSize / 16; ++across) {
#pragma unroll
      for (int part = kQueries; part <= kKeys; ++part) {
        uint32_t left[4];
        load_left(left, tiles + part * kTileBytes, warp, across);
#pragma unroll
        for (int b = 0; b < 4; ++b) {
          if (b <= warp) multiply_transposed<T>(products[part][b], left, tiles + kKeys * kTileBytes, b, across);
        }
      }
    }
#pragma unroll 1
    for (int share = 0; share < shares; ++share) {
      T* out = static_cast<T*>(chunks.mixing) + ((row + 16 * warp) * p.heads + head_of(share).index) * 2 * kChunk;
      write_mixing<T>(products, shared.logs[share], shared.betas[share], shared.diagonals[warp], out,
                      p.heads * 2 * kChunk, chunk.count - 16 * warp);
    }
  }
}

// ---- delta_scan: a warp holds 16 rows of a matrix, and needs no other warp's; four more warps fetch the chunks ----

constexpr int kFetchThreads = 128;

DEVICE uint32_t transposed(uint32_t block) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(block));
  return result;
}

// Starts to copy a chunk's queries, keys, mixing and decays to a stage, with zeros for the rows that it lacks.
template <class T>
DEVICE void fetch(const DeltaChunkParams& chunks, const DeltaHead& head, int64_t first_row, int count, uint32_t stage) {
  const DeltaParams& p = chunks.delta;
  const int thread = threadIdx.x - 32 * chunks.warps, piece = thread % 16, keys = p.key_heads * kSize;
  const T* queries = static_cast<const T*>(chunks.queries_and_keys) + head.key_head() * kSize + 8 * piece;
  const T* mixing = static_cast<const T*>(chunks.mixing) + head.index * 2 * kChunk + 8 * piece;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = 8 * i + thread / 16;
    const int64_t from = first_row + min(row, count - 1);
    const uint32_t to = stage + tile_offset(row, piece);
    copy_async(to, queries + from * 2 * keys, row < count);
    copy_async(to + kTileBytes, queries + from * 2 * keys + keys, row < count);
    if (piece % 8 / 2 <= i / 2) copy_async(to + 2 * kTileBytes, mixing + from * p.heads * 2 * kChunk, row < count);
  }
  if (thread < kChunk) {
    const float* from = chunks.decays + 2 * (head.index * int64_t(p.rows) + first_row + min(thread, count - 1));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(stage + 3 * kTileBytes + 8 * thread), "l"(from),
                 "r"(thread < count ? 8 : 0));
  }
}

// Notes the inputs before each place at which the state is kept. A thread reads a channel before it writes it.
template <class T>
DEVICE void note_inputs(const DeltaHead& head, const DeltaSequence& sequence, int element) {
  const DeltaParams& p = head.p;
#pragma unroll 1
  for (int number = 0; number <= kSnapshots; ++number) {
    const int place = sequence.kept_place(p, number), slot = sequence.kept_slot(number);
    if (!place) continue;
    if (element == 0) head.settled(slot) = place;
#pragma unroll 1
    for (int part = 0; part < 4 && element < head.width(part); ++part) {
      const int channel = head.first_channel(part) + element;
      for (int back = 1 - p.taps; back < 0; ++back) {
        const int early = place + back - sequence.start;
        head.noted(slot)[back * head.channels() + channel] =
            early >= 0 ? float(*head.input<T>(sequence.row_of(place + back), part, element))
                       : head.noted(sequence.slots[kSourceSlot])[early * head.channels() + channel];
      }
    }
  }
}

// All is transposed, so that the matrix is the left operand: a fragment's rows are values, and its columns are keys'
// elements or tokens. Row 8h + 2c + e is value 4c + 2h + e, so that a lane moves four adjacent values of a token.
template <class T>
struct Scan {
  float matrix[kSize / 16][8];
  uint2 values[kChunk / 8];

  // Calls `visit` with each adjacent pair of elements, and its offset in a stored matrix that begins at these rows.
  template <class Visit>
  DEVICE void each_pair(Visit visit) {
    const int lane = lane_index(), corner = (lane / 8 * 4 + lane / 4 % 2) * kSize + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 2)
      visit(matrix[i / 8][i % 8], matrix[i / 8][i % 8 + 1], corner + 2 * half_of(i) * kSize + column_of(i));
  }

  DEVICE void load_values(const T* from, int pitch, int count) {
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i) {
      const int token = 8 * i + lane_index() / 4;
      values[i] =
          token < count ? *reinterpret_cast<const uint2*>(from + token * pitch + lane_index() % 4 * 4) : uint2{};
    }
  }

  // Takes in a chunk of `count` tokens, whose results go to `out`, and starts to load the values of the next.
  DEVICE void advance(const char* stage, T* out, int pitch, int count, int next_count) {
    const uint32_t queries = shared_address(stage), keys = queries + kTileBytes, mixing = keys + kTileBytes;
    const float4* decays = reinterpret_cast<const float4*>(stage + 3 * kTileBytes) + lane_index() % 4;
    float sums[4][8] = {}, results[4][8] = {};
#pragma unroll
    for (int across = 0; across < kSize / 16; ++across) {
      uint32_t left[4];
      pack_all<T>(left, matrix[across]);
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        multiply_transposed<T>(sums[b], left, keys, b, across);
        multiply_transposed<T>(results[b], left, queries, b, across);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk / 2; i += 2) {
      const float4 decay = decays[i / 4 * 4];
      const float2 value = unpack<T>(transposed(half_of(i) ? values[i / 4].y : values[i / 4].x));
      float *sum = sums[i / 8] + i % 8, *result = results[i / 8] + i % 8;
      sum[0] = value.x - decay.x * sum[0], sum[1] = value.y - decay.z * sum[1];
      result[0] *= decay.x, result[1] *= decay.z;
    }
    load_values(out + int64_t(count) * pitch, pitch, next_count);
    const float left_at_end = reinterpret_cast<const float2*>(stage + 3 * kTileBytes)[count - 1].x;
    each_pair([&](float& first, float& second, int) { first *= left_at_end, second *= left_at_end; });
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      uint32_t packed[4];
      float corrections[8] = {};
      pack_all<T>(packed, sums[b]);
      multiply_transposed<T>(corrections, packed, mixing, b, b);
      pack_all<T>(packed, corrections);
#pragma unroll
      for (int later = b + 1; later < 4; ++later) multiply_transposed<T>(sums[later], packed, mixing, later, b);
#pragma unroll
      for (int later = b; later < 4; ++later) multiply_transposed<T>(results[later], packed, mixing, later, 4 + b);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float4 decay = decays[(2 * b + i / 4) * 4];
        packed[i / 2] = pack<T>(corrections[i] * decay.y, corrections[i + 1] * decay.w);
      }
#pragma unroll
      for (int across = 0; across < kSize / 16; ++across) multiply<T>(matrix[across], packed, keys, b, across);
      pack_all<T>(packed, results[b]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = 16 * b + 8 * i + lane_index() / 4;
        const uint2 four = {transposed(packed[2 * i]), transposed(packed[2 * i + 1])};
        if (token < count) *reinterpret_cast<uint2*>(out + token * pitch + lane_index() % 4 * 4) = four;
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(128 + kFetchThreads, 1) delta_scan(const __grid_constant__ DeltaChunkParams chunks) {
  extern __shared__ uint4 memory[];
  const DeltaParams& p = chunks.delta;
  const int warp = warp_index(), parts = kSize / 16 / chunks.warps, pitch = p.heads * kSize;
  const auto stage = [&](int number) {
    return reinterpret_cast<const char*>(memory) + (number & chunks.stages - 1) * kDeltaStageBytes;
  };
  const auto synchronize = [] { asm volatile("bar.sync 0;" ::: "memory"); };  // each role has a loop of its own
  wait_for_previous_kernel();
  const int items = Sequences{p.sequences}.count() * p.heads * parts;
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const DeltaSequence sequence(p, item / (p.heads * parts));
    if (sequence.rows() <= kDeltaStepRows) continue;
    const DeltaHead head{p, item / parts % p.heads};
    const int numbers = ceil_div(sequence.length, kChunk) - sequence.start / kChunk;

    if (warp >= chunks.warps) {
      for (int number = 1 - chunks.stages; number < numbers; ++number) {
        if (number >= 0) {
          chunks.stages == 2 ? copy_async_wait<0>() : copy_async_wait<2>();
          synchronize();
        }
        const int ahead = number + chunks.stages - 1;
        if (const Chunk chunk(sequence, ahead); chunk.count > 0)
          fetch<T>(chunks, head, sequence.row_of(chunk.place), chunk.count, shared_address(stage(ahead)));
        copy_async_commit();
      }
      if (p.records && item % parts == 0) note_inputs<T>(head, sequence, threadIdx.x - 32 * chunks.warps);
    } else {
      const int first_value = 16 * (item % parts * chunks.warps + warp);
      Scan<T> scan = {};
      if (sequence.start) {
        const float* from = head.matrix(sequence.slots[kSourceSlot]) + first_value * kSize;
        scan.each_pair([&](float& first, float& second, int offset) {
          const float2 pair = *reinterpret_cast<const float2*>(from + offset);
          first = pair.x, second = pair.y;
        });
      }
      scan.load_values(head.out<T>(sequence.first_row) + first_value, pitch, Chunk(sequence, 0).count);
#pragma unroll 1
      for (int number = 0; number < numbers; ++number) {
        const Chunk chunk(sequence, number);
        synchronize();
        scan.advance(stage(number), head.out<T>(sequence.row_of(chunk.place)) + first_value, pitch, chunk.count,
                     Chunk(sequence, number + 1).count);
#pragma unroll 1
        for (int kept = 0; p.records && kept <= kSnapshots; ++kept) {
          if (sequence.kept_place(p, kept) != chunk.place + chunk.count) continue;
          float* to = head.matrix(sequence.kept_slot(kept)) + first_value * kSize;
          scan.each_pair([&](float& first, float& second, int offset) {
            *reinterpret_cast<float2*>(to + offset) = {first, second};
          });
        }
      }
    }
    __syncthreads();
  }
}

// ---- delta_norm: 16 lanes take one head of one row ----

constexpr int kNormThreads = 256;

template <class T>
__global__ void __launch_bounds__(kNormThreads) delta_norm(const __grid_constant__ DeltaChunkParams chunks) {
  using V = Vector<T>;
  const DeltaParams& p = chunks.delta;
  const int index = (blockIdx.y * kNormThreads + threadIdx.x) / 16, first = threadIdx.x % 16 * 8;
  const DeltaHead head{p, min(index, p.heads - 1)};
  wait_for_previous_kernel();
  T* out = head.out<T>(blockIdx.x) + first;
  const V results = index < p.heads ? V::load(out) : V{}, z = V::load(head.z<T>(blockIdx.x) + first);
  const Vector<float> gain[] = {Vector<float>::load(p.gain + first), Vector<float>::load(p.gain + first + 4)};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += results[i] * results[i];
  // The results still lack their factor of 1 / sqrt(kSize).
  const float scale = rsqrtf(lanes_sum<16>(squares) / kSize + kSize * p.eps);
  typename V::Floats values;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = results[i] * scale * gain[i / 4][i % 4] * z[i] * sigmoid<T>(z[i]);
  if (index < p.heads) V::from(values).store(out);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "delta_prepare",
      +[](const DeltaChunkParams& p, Queue& queue) { queue.launch(delta_prepare<T>, {p.blocks, kPrepareThreads}, p); });
  add_launcher<T>(
      "delta_scan", +[](const DeltaChunkParams& p, Queue& queue) {
        queue.launch(delta_scan<T>, {p.blocks, 32 * p.warps + kFetchThreads, p.stages * kDeltaStageBytes}, p);
      });
  add_launcher<T>(
      "delta_norm", +[](const DeltaChunkParams& p, Queue& queue) {
        queue.launch(delta_norm<T>, {p.delta.rows, kNormThreads, 0, 1, ceil_div(16 * p.delta.heads, kNormThreads)}, p);
      });
});

}  // namespace
}  // namespace warpnet
