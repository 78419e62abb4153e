// How a warp takes a stack of experts into mma.sync, 16 rows and 64 columns at a time, for each format of weights.
//
// A reader's `copy` starts to bring a few such tiles into shared memory. Its `unpacking` calls `use` with the function
// that gives lane 4g + t a tile's runs of rows 2g + r and columns 32j + 8t, so that the choice of that function lies
// outside any loop in `use`. A dot product does not care about the order of k, so a run is used as it comes, against
// the same eight columns of x.
#pragma once

#include "decode/ring.cuh"
#include "experts/expert.cuh"
#include "quantized/fp8.cuh"
#include "quantized/mxfp4.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {

constexpr int kRowBytes = 2 * kTileColumns;  // of a 16-bit tile

// ptxas 13.0 emits an illegal instruction if the address of a copy with a policy has a uniform addend. It cannot split
// one off after the XOR, which changes nothing.
DEVICE void copy_async(uint32_t to, const void* from, uint64_t policy) {
  to ^= threadIdx.y;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(policy));
}

// Where 16 bytes of a row lie in a 16-bit tile. A quarter of a warp reads 64 bytes from each of two rows, which are
// kApart rows apart and must fall in different banks.
template <int kApart>
DEVICE int swizzled(int row, int piece) {
  return row * kRowBytes + 16 * (piece ^ (row & kApart ? 4 : 0));
}

// One tile as a lane holds it.
template <class T>
struct Runs {
  Vector<T> values[2][2];  // by j and r
  float2 scales;           // of the two rows' sums, for a reader that is kScaled
};

template <class T>
class PlainReader {
 public:
  static constexpr bool kScaled = false;

  DEVICE PlainReader(const ExpertParams& p, int row)
      : from_(static_cast<const char*>(p.weight) + (row + lane_index() / 8) * 2ll * p.k + lane_index() % 8 * 16) {}

  DEVICE void copy(const ExpertParams& p, uint32_t to, int first, int count, uint64_t policy) const {
    to += swizzled<2>(lane_index() / 8, lane_index() % 8);
    const char* from = from_ + first * kRowBytes;
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile, to += kTileBytes, from += kRowBytes) {
#pragma unroll
      for (int row = 0; row < kBandRows; row += 4) copy_async(to + row * kRowBytes, from + row * 2 * p.k, policy);
    }
  }

  template <class Use>
  static DEVICE void unpacking(const ExpertParams&, Use use) {
    use([](const char* from, int tile, Runs<T>& runs) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = swizzled<2>(lane_index() / 4 * 2 + i % 2, i / 2 * 4 + lane_index() % 4);
        runs.values[i / 2][i % 2] = Vector<T>::load(reinterpret_cast<const T*>(from + tile * kTileBytes + at));
      }
    });
  }

 private:
  static constexpr int kTileBytes = kBandRows * kRowBytes;
  const char* from_;
};

// Copies tiles with their headers, as they lie in a band.
class BandReader {
 public:
  static constexpr bool kScaled = false;

  DEVICE BandReader(const ExpertParams& p, int row)
      : from_(static_cast<const char*>(p.weight) + int64_t(row / kBandRows) * p.band_bytes + 16 * lane_index()) {}

  DEVICE void copy(const ExpertParams& p, uint32_t to, int first, int count, uint64_t policy) const {
    const int own = 16 * lane_index();
    copy_tiles(p.format, first, count, [&](int at, int start, int bytes) {
      const char* from = from_ + start;
#pragma unroll 1
      for (int done = own; done < bytes; done += 1024, from += 1024) {
        copy_async(to + at + done, from, policy);
        if (done + 512 < bytes) copy_async(to + at + done + 512, from + 512, policy);
      }
    });
  }

 private:
  const char* from_;
};

template <class T>
struct IntegerReader : BandReader {
  using BandReader::BandReader;

  template <class Use>
  static DEVICE void unpacking(const ExpertParams& p, Use use) {
    const TileFormat& f = p.format;
    with_codec<T>(f, [&](auto codec) {
      use([&](const char* from, int tile, Runs<T>& runs) {
        codec.runs(f, from + header_at(f, tile), from + tile_at(f, tile), lane_index() / 4, lane_index() % 4,
                   runs.values);
      });
    });
  }
};

template <class T>
struct Mxfp4Reader : BandReader {
  using BandReader::BandReader;

  template <class Use>
  static DEVICE void unpacking(const ExpertParams&, Use use) {
    use([](const char* from, int tile, Runs<T>& runs) { unpack_mxfp4(from + tile * kMxfp4TileBytes, runs.values); });
  }
};

// A tile here is the scales of its group, and then half of one of FP8's own tiles. Two rows share 128 bytes of shared
// memory, whose pieces are swizzled against bank conflicts.
template <class T>
class Fp8Reader {
 public:
  static constexpr bool kScaled = true;

  DEVICE Fp8Reader(const ExpertParams& p, int row)
      : from_(static_cast<const char*>(p.weight) + int64_t(row / kBandRows) * p.band_bytes) {}

  DEVICE void copy(const ExpertParams& p, uint32_t to, int first, int count, uint64_t policy) const {
    const int lane = lane_index();
    const char* scales = from_ + ceil_div(p.k, 2 * kTileColumns) * kFp8TileBytes + 16 * lane;
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile, to += kTileBytes) {
      if (16 * lane < kFp8HeaderBytes)
        copy_async(to + 16 * lane, scales + (tile >> p.format.span_shift) * kFp8HeaderBytes, policy);
      const char* codes = from_ + tile / 2 * kFp8TileBytes + tile % 2 * kTileColumns + lane % 4 * 16;
#pragma unroll
      for (int row = 0; row < kBandRows; row += 8)
        copy_async(to + place(row + lane / 4, lane % 4 * 16), codes + (row + lane / 4) * 2 * kTileColumns, policy);
    }
  }

  template <class Use>
  static DEVICE void unpacking(const ExpertParams&, Use use) {
    use([](const char* from, int tile, Runs<T>& runs) { unpack(from + tile * kTileBytes, runs); });
  }

 private:
  static constexpr int kTileBytes = kFp8HeaderBytes + kBandRows * kTileColumns;

  static DEVICE int place(int row, int column) {
    return kFp8HeaderBytes + ((row * kTileColumns + column) ^ row / 2 % 4 * 32);
  }

  static DEVICE void unpack(const char* from, Runs<T>& runs) {
    using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
    const Pair factor{T(kWideningFactor<T>), T(kWideningFactor<T>)};
    runs.scales = reinterpret_cast<const float2*>(from)[lane_index() / 4];
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const int j = run / 2, r = run % 2;
      const uint2 codes =
          *reinterpret_cast<const uint2*>(from + place(lane_index() / 4 * 2 + r, 32 * j + lane_index() % 4 * 8));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t small = widen_pair<T>(i < 2 ? codes.x : codes.y, 0, i % 2 ? kHighCodes : kLowCodes);
        const Pair pair = __hmul2(reinterpret_cast<const Pair&>(small), factor);
        runs.values[j][r].words[i] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
  }

  const char* from_;
};

// Adds a tile's products with eight rows of x, of which lane 4g + t holds row g's columns 32j + 8t. Sum i is that of
// weight row 2g + i / 2 and row 2t + i % 2 of x.
template <class Reader, class T>
DEVICE void multiply(float (&sums)[4], const Runs<T>& runs, const Vector<T> (&x)[2]) {
  float unscaled[4] = {};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int j = step / 2, word = step % 2 * 2;
    const uint32_t *even = runs.values[j][0].words + word, *odd = runs.values[j][1].words + word;
    const uint32_t a[] = {even[0], odd[0], even[1], odd[1]};
    mma<T>(Reader::kScaled ? unscaled : sums, a, x[j].words[word], x[j].words[word + 1]);
  }
  if constexpr (Reader::kScaled) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += unscaled[i] * (i < 2 ? runs.scales.x : runs.scales.y);
  }
}

// Calls `add` with each format's name, a null pointer to its reader, and a value of each 16-bit type.
template <class Add>
bool for_each_reader(Add add) {
  return for_each_type<half, bfloat16>([&](auto value) {
    using T = decltype(value);
    add("plain", static_cast<PlainReader<T>*>(nullptr), value);
    add("integer", static_cast<IntegerReader<T>*>(nullptr), value);
    add("fp8", static_cast<Fp8Reader<T>*>(nullptr), value);
    add("mxfp4", static_cast<Mxfp4Reader<T>*>(nullptr), value);
  });
}

}  // namespace warpnet
