#include "host_copy.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace warpnet {
namespace {

constexpr size_t kPieceBytes = 128 * 1024, kLeastSharedBytes = 1024 * 1024;
constexpr unsigned kMostThreads = 12;

// Writes past the caches. A GPU reads lines that are still in a core's cache at a fifth of the bus's speed.
void copy_to_memory(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  done = std::min(-reinterpret_cast<uintptr_t>(to) % sizeof(__m128i), bytes);
  std::memcpy(to, from, done);
  for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

// Threads take pieces until none is left, so one that wakes late delays nothing.
struct Job {
  char* to;
  const char* from;
  size_t bytes;
  std::atomic<size_t> taken{0}, copied{0};

  void work() {
    for (size_t start; (start = taken.fetch_add(kPieceBytes)) < bytes;) {
      const size_t count = std::min(kPieceBytes, bytes - start);
      copy_to_memory(to + start, from + start, count);
      copied += count;
    }
  }
};

class Helpers {
 public:
  Helpers() {
    for (unsigned i = 1; i < std::min(std::thread::hardware_concurrency(), kMostThreads); ++i) {
      std::thread([this] { serve(); }).detach();
    }
  }

  void post(std::shared_ptr<Job> job) {
    {
      std::lock_guard lock(mutex_);
      latest_ = std::move(job);
    }
    posted_.notify_all();
  }

 private:
  void serve() {
    for (std::shared_ptr<Job> job;; job->work()) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return latest_ != job; });
      job = latest_;
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::shared_ptr<Job> latest_;
};

}  // namespace

void copy_on_host(char* to, const char* from, size_t bytes) {
  const std::shared_ptr<Job> job(new Job{to, from, bytes});
  if (bytes >= kLeastSharedBytes) {
    static Helpers& helpers = *new Helpers;  // never destroyed, since its threads last until the process ends
    helpers.post(job);
  }
  job->work();
  while (job->copied < bytes) std::this_thread::yield();
}

}  // namespace warpnet
