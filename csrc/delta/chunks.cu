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
DEVICE uint32_t tile_offset(uint32_t row, uint32_t piece) { return row * kRowBytes + (piece ^ row % 8) * 16; }

// The same for a row and a piece of the block of 16 x 16 at these block coordinates.
DEVICE uint32_t block_offset(int down, int across, uint32_t row, uint32_t piece) {
  return (tile_offset(row, piece) ^ 32 * across) + 16 * kRowBytes * down;
}

// A block as the left operand of mma.
DEVICE void load_left(uint32_t (&r)[4], uint32_t tile, int down, int across) {
  load_matrices(r, tile + block_offset(down, across, threadIdx.x % 16, threadIdx.x / 16 % 2));
}

// sums += left block^T
template <class T>
DEVICE void multiply_transposed(float (&sums)[8], const uint32_t (&left)[4], uint32_t tile, int down, int across) {
  uint32_t r[4];
  load_matrices(r, tile + block_offset(down, across, threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8, threadIdx.x / 8 % 2));
  mma<T>(sums, left, r[0], r[1]);
  mma<T>(sums + 4, left, r[2], r[3]);
}

// sums += left block
template <class T>
DEVICE void multiply(float (&sums)[8], const uint32_t (&left)[4], uint32_t tile, int down, int across) {
  uint32_t r[4];
  load_matrices_transposed(r, tile + block_offset(down, across, threadIdx.x % 16, threadIdx.x / 16 % 2));
  mma<T>(sums, left, r[0], r[1]);
  mma<T>(sums + 4, left, r[2], r[3]);
}

// ---- delta_prepare: a block takes one chunk of one key head, and of the value heads that share it ----

constexpr int kPrepareThreads = 256, kThreadRows = 16 * kChunk / kPrepareThreads;

struct PrepareShared {
  uint4 tiles[2][kTileBytes / 16];       // the queries and the keys
  float logs[kDeltaMostShares][kChunk];  // of `left`, to base 2
  float betas[kDeltaMostShares][kChunk];
  alignas(16) float diagonals[4][16][20];
};

DEVICE void prefetch_to_l1(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer)); }

// One part of a head after the convolution and SiLU. A thread takes eight columns of a few rows.
template <class T>
DEVICE void convolve(const DeltaChunkParams& chunks, const DeltaHead& head, int part, const DeltaSequence& sequence,
                     const Chunk& chunk, PrepareShared& shared) {
  using V = Vector<T>;
  const DeltaParams& p = chunks.delta;
  const int piece = threadIdx.x % 16, first = threadIdx.x / 16 * kThreadRows,
            column = head.first_column(part) + 8 * piece;
  const int64_t row = sequence.row_of(chunk.place) + first;
  const T* x = static_cast<const T*>(p.x) + row * p.x_pitch + column;
  V inputs[kBefore + kThreadRows];
#pragma unroll
  for (int i = -kBefore; i < kThreadRows; ++i) {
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
  for (int i = 0; i < kThreadRows; ++i) {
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
  const Decay decay = head.decay();
  float own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool live = first + i < count;
    own[i] = live ? kLog2E * decay.log(float(*head.input<T>(row + first + i, kGates, 1))) : 0;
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

// Rows from 16 * `down` of one head's triangle for this part, from that part's products with the keys.
template <class T>
DEVICE void write_mixing(const float (&products)[4][8], int part, int down, const float* logs, const float* betas,
                         float (&diagonal)[16][20], T* out, int pitch, int rows) {
  const uint32_t lane = threadIdx.x % 32;
  asm volatile("" : "+r"(pitch), "+r"(rows));  // or what derives from them would be kept from head to head
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b > down) break;
    float factors[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t row = lane / 4 + 8 * half_of(i), column = 2 * (lane % 4) + column_of(i);
      const float between = fast_exp2(fminf(logs[16 * down + row] - logs[16 * b + column], 0));
      factors[i] = b == down && column > row ? 0 : (part == kKeys ? -between : between) * products[b][i];
      if (part == kKeys && b == down) diagonal[row][column] = factors[i] * betas[16 * down + row];
    }
    uint32_t packed[4];
    pack_all<T>(packed, factors);
    if (part == kQueries || b < down) store_fragment<16, true>(packed, out + 16 * b, pitch, rows, 16);
  }
  if (part == kQueries) return;
  __syncwarp();
  float solved[16];  // a column of the diagonal block's solution, by forward substitution
  out += 16 * down + lane;
#pragma unroll
  for (int i = 0; i < 16; ++i, out += pitch) {
    solved[i] = i == lane ? betas[16 * down + i] : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) solved[i] += diagonal[i][j] * solved[j];
    if (lane < 16 && i < rows) *out = T(solved[i]);
  }
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(kPrepareThreads, 2) delta_prepare(const __grid_constant__ DeltaChunkParams chunks) {
  __shared__ PrepareShared shared;
  const DeltaParams& p = chunks.delta;
  const Sequences sequences{p.sequences};
  const int warp = warp_index(), shares = p.heads / p.key_heads;
  wait_for_previous_kernel();
  // Sequence i numbers its chunks from first_number(i), which leaves room for them wherever its pages begin.
  const auto first_number = [&](int i) { return sequences[i].start / kChunk + 2 * i; };
  const int live = sequences.count();
  const int number = blockIdx.x / p.key_heads, key_head = blockIdx.x % p.key_heads;
  int index = -1;
  for (int first = 0; first < live; first += kPrepareThreads)
    index += __syncthreads_count(first + int(threadIdx.x) < live && first_number(first + threadIdx.x) <= number);
  if (index < 0) return;
  const DeltaSequence sequence(p, index);
  const Chunk chunk(sequence, number - first_number(index));
  if (sequence.rows() <= kDeltaStepRows || chunk.count <= 0) return;

  const int64_t row = sequence.row_of(chunk.place);
  const auto head_of = [&](int share) {
    return DeltaHead{p, p.tiled ? share * p.key_heads + key_head : key_head * shares + share};
  };
  for (int i = threadIdx.x / 128; i < kValues + shares && threadIdx.x % kChunk < chunk.count; i += 2) {
    const DeltaHead head = head_of(max(i - kValues, 0));
    prefetch_to_l1(head.input<T>(row + threadIdx.x % kChunk, min(i, int(kValues)), threadIdx.x & 64));
  }
  if (threadIdx.x < 2 * kChunk && threadIdx.x % kChunk < chunk.count)
    prefetch_to_l1(head_of(0).template input<T>(row + threadIdx.x % kChunk, kGates, threadIdx.x / kChunk));
#pragma unroll 1
  for (int i = 0; i < kValues + shares; ++i)
    convolve<T>(chunks, head_of(max(i - kValues, 0)), min(i, int(kValues)), sequence, chunk, shared);
  __syncthreads();

  // Lower rows have more work, so the two warps that share a scheduler take opposite ends.
  const int part = warp / 4, down = part == kKeys ? warp % 4 : 3 - warp;
  if (const int share = 2 * down + part; share < shares)  // by the warps that have least to multiply
    sum_decays<T>(chunks, head_of(share), row, chunk.count, shared.logs[share], shared.betas[share]);
  const uint32_t tiles = shared_address(shared.tiles);
  float products[4][8] = {};
#pragma unroll 2
  for (int across = 0; across < kSize / 16; ++across) {
    uint32_t left[4];
    load_left(left, tiles + part * kTileBytes, down, across);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (b <= down) multiply_transposed<T>(products[b], left, tiles + kKeys * kTileBytes, b, across);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int share = 0; share < shares; ++share) {
    const int64_t first = ((row + 16 * down) * p.heads + head_of(share).index) * 2 + (part == kQueries);
    write_mixing<T>(products, part, down, shared.logs[share], shared.betas[share], shared.diagonals[down],
                    static_cast<T*>(chunks.mixing) + first * kChunk, p.heads * 2 * kChunk, chunk.count - 16 * down);
  }
}

// ---- delta_scan: a warp holds 16 rows of a matrix, and needs no other warp's; four more warps fetch the chunks ----

constexpr int kFetchThreads = 128;

DEVICE uint32_t transposed(uint32_t block) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(block));
  return result;
}

// Eight bytes, or zeros without reading. Being predicated, this and the next cost the unrolled scan no branch.
DEVICE uint2 load_if(bool wanted, const void* from) {
  uint2 bits = {};
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.v2.u32 {%0, %1}, [%3];\n}"
               : "+r"(bits.x), "+r"(bits.y)
               : "r"(int(wanted)), "l"(from));
  return bits;
}

DEVICE void store_if(bool wanted, void* to, uint2 bits) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v2.u32 [%1], {%2, %3};\n}" ::"r"(int(wanted)),
               "l"(to), "r"(bits.x), "r"(bits.y));
}

// Starts to copy a chunk's queries, keys, mixing and decays to a stage, with zeros for the rows that it lacks.
template <class T>
DEVICE void fetch(const DeltaChunkParams& chunks, const DeltaHead& head, int key_head, int64_t first_row, int count,
                  uint32_t stage) {
  const DeltaParams& p = chunks.delta;
  const uint32_t thread = threadIdx.x - 32 * chunks.warps, piece = thread % 16, row = thread / 16;
  const uint32_t keys = p.key_heads * kSize, mixing_pitch = p.heads * 2 * kChunk, to = stage + tile_offset(row, piece);
  const T* queries =
      static_cast<const T*>(chunks.queries_and_keys) + first_row * 2 * keys + key_head * kSize + 8 * piece;
  const T* mixing =
      static_cast<const T*>(chunks.mixing) + first_row * mixing_pitch + head.index * 2 * kChunk + 8 * piece;
#pragma unroll
  for (int i = 0; i < kChunk; i += 8) {
    const bool live = row + i < count;
    const uint32_t from = live ? row + i : 0;
    copy_async(to + i * kRowBytes, queries + from * 2 * keys, live);
    copy_async(to + i * kRowBytes + kTileBytes, queries + (from * 2 + 1) * keys, live);
    if (piece % 8 / 2 <= i / 16) copy_async(to + i * kRowBytes + 2 * kTileBytes, mixing + from * mixing_pitch, live);
  }
  if (thread / 2 < count) prefetch_to_l2(head.out<T>(first_row + thread / 2) + thread % 2 * 64);
  if (thread < kChunk) {
    const float* from = chunks.decays + 2 * (head.index * int64_t(p.rows) + first_row + min(int(thread), count - 1));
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
    const auto each_input = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kBefore; ++i) {
        const int part = i / kBefore, back = i % kBefore - kBefore;
        if (element < head.width(part) && back > -p.taps) visit(i, part, back, head.first_channel(part) + element);
      }
    };
    T brought[4 * kBefore] = {};
    float earlier[4 * kBefore] = {};
    each_input([&](int i, int part, int back, int channel) {
      const int early = place + back - sequence.start;
      if (early >= 0) brought[i] = *head.input<T>(sequence.row_of(place + back), part, element);
      if (early < 0) earlier[i] = head.noted(sequence.slots[kSourceSlot])[early * head.channels() + channel];
    });
    each_input([&](int i, int, int back, int channel) {
      head.noted(slot)[back * head.channels() + channel] = float(brought[i]) + earlier[i];
    });
  }
}

// All is transposed, so that the matrix is the left operand: a fragment's rows are values, and its columns are keys'
// elements or tokens. Row 8h + 2c + e is value 4c + 2h + e, so that a lane moves four adjacent values of a token.
template <class T>
struct Scan {
  float matrix[kSize / 16][8];
  uint2 values[kChunk / 8];

  char* out;       // this lane's part of the chunk's first eight tokens
  uint32_t pitch;  // the bytes from there to the next eight

  // Calls `visit` with each adjacent pair of elements, and where it lies in a stored matrix that begins at `rows`.
  template <class Visit>
  DEVICE void each_pair(float* rows, Visit visit) {
    const uint32_t lane = threadIdx.x % 32;
    float2* corner = reinterpret_cast<float2*>(rows + (lane / 8 * 4 + lane / 4 % 2) * kSize) + lane % 4;
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 2)
      visit(matrix[i / 8][i % 8], matrix[i / 8][i % 8 + 1], corner[half_of(i) * kSize + column_of(i) / 2]);
  }

  DEVICE void load_values(const char* from, int count) {
    count -= threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i) values[i] = load_if(8 * i < count, from + uint64_t(pitch) * i);
  }

  // Takes in a chunk of `count` tokens, writes their results, and starts to load the values of the next.
  DEVICE void advance(const char* stage, int count, int next_count) {
    const uint32_t queries = shared_address(stage), keys = queries + kTileBytes, mixing = keys + kTileBytes;
    const float4* decays = reinterpret_cast<const float4*>(stage + 3 * kTileBytes) + threadIdx.x % 4;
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
    char* const next = out + pitch / 8 * count;
    load_values(next, next_count);
    const float left_at_end = reinterpret_cast<const float2*>(stage + 3 * kTileBytes)[count - 1].x;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) matrix[i / 8][i % 8] *= left_at_end;
    count -= threadIdx.x % 32 / 4;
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
        const uint2 four = {transposed(packed[2 * i]), transposed(packed[2 * i + 1])};
        store_if(16 * b + 8 * i < count, out + uint64_t(pitch) * (2 * b + i), four);
      }
    }
    out = next;
  }
};

template <class T>
__global__ void __launch_bounds__(128 + kFetchThreads, 1) delta_scan(const __grid_constant__ DeltaChunkParams chunks) {
  extern __shared__ uint4 memory[];
  const DeltaParams& p = chunks.delta;
  const int warp = warp_index(), parts = kSize / 16 / chunks.warps;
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
      const int key_head = head.key_head();
      for (int number = 1 - chunks.stages; number < numbers; ++number) {
        if (number >= 0) {
          chunks.stages == 2 ? copy_async_wait<0>() : copy_async_wait<2>();
          synchronize();
        }
        const int ahead = number + chunks.stages - 1;
        if (const Chunk chunk(sequence, ahead); chunk.count > 0)
          fetch<T>(chunks, head, key_head, sequence.row_of(chunk.place), chunk.count, shared_address(stage(ahead)));
        copy_async_commit();
      }
      if (p.records && item % parts == 0) note_inputs<T>(head, sequence, threadIdx.x - 32 * chunks.warps);
    } else {
      const int first_value = 16 * (item % parts * chunks.warps + warp);
      Scan<T> scan = {};
      if (sequence.start) {
        scan.each_pair(head.matrix(sequence.slots[kSourceSlot]) + first_value * kSize,
                       [](float& first, float& second, float2 stored) { first = stored.x, second = stored.y; });
      }
      scan.out = reinterpret_cast<char*>(head.out<T>(sequence.first_row + lane_index() / 4) + first_value +
                                         threadIdx.x % 4 * 4);
      scan.pitch = 8 * p.heads * kRowBytes;
      scan.load_values(scan.out, Chunk(sequence, 0).count);
      // Lane i looks after place number i at which the state is kept.
      const int kept = p.records && lane_index() <= kSnapshots ? sequence.kept_place(p, lane_index()) : 0;
#pragma unroll 1
      for (int number = 0; number < numbers; ++number) {
        const Chunk chunk(sequence, number);
        synchronize();
        scan.advance(stage(number), chunk.count, Chunk(sequence, number + 1).count);
        for (uint32_t due = __ballot_sync(kAllLanes, kept == chunk.place + chunk.count); due; due &= due - 1) {
          scan.each_pair(head.matrix(sequence.kept_slot(__ffs(due) - 1)) + first_value * kSize,
                         [](float first, float second, float2& stored) { stored = {first, second}; });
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
      "delta_prepare", +[](const DeltaChunkParams& p, Queue& queue) {
        const int64_t numbers = p.delta.rows / kChunk + 2 * p.delta.sequences.count;
        queue.launch(delta_prepare<T>, {numbers * p.delta.key_heads, kPrepareThreads}, p);
      });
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
