#include "cpu/team.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace warpnet::cpu {
namespace {

constexpr long kLeastShare = 1 << 15;  // multiply-adds that repay handing them to another thread
constexpr long kLineFloats = 16;
constexpr int kMostJobs = 8;              // further callers work alone
constexpr unsigned kSelfishTurns = 2048;  // on a busy machine, a core that is offered is gone for milliseconds
// A helper looks for work this long, then sleeps. That spans the Python between two calls, for one that is woken may be
// put on its caller's core.
constexpr auto kPatience = std::chrono::milliseconds(2);

// Waits a moment. In a long wait it now and then offers the core to other threads, one of which may be the one awaited.
void relax(unsigned turn) {
  if (turn > kSelfishTurns && turn % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

struct Work {
  Team::Task task;
  const void* context;
  long count, least_items;
  int threads;
  float* scratch;
  long scratch_each;
};

// A loop that helpers may join. Its owner waits only for those inside it, never for one that has yet to wake.
class alignas(64) Job {
 public:
  bool claim() { return !claimed_.exchange(true); }

  void open(const Work& work) {
    work_ = work;
    next_ = 0;
    seats_ = 1;
    open_ = true;
  }

  void finish() {
    take_items(0);
    for (unsigned turn = 0; visitors_ > 0; ++turn) relax(turn);
    claimed_ = false;
  }

  bool help() {
    if (!open_) return false;
    ++visitors_;
    bool helped = false;
    if (open_ && seats_ < work_.threads) {  // `work_` cannot change while an open job has a visitor
      const int seat = seats_++;
      helped = seat < work_.threads;
      if (helped) take_items(seat);
    }
    --visitors_;
    return helped;
  }

 private:
  // Shares shrink as the loop goes on: long runs suit the prefetcher, and short ones let all threads end together.
  void take_items(int seat) {
    float* scratch = work_.scratch + seat * work_.scratch_each;
    for (long first = next_; first < work_.count; first = next_) {
      const long share = std::max(work_.least_items, (work_.count - first) / (2 * work_.threads));
      const long stop = std::min(first + share, work_.count);
      if (!next_.compare_exchange_weak(first, stop)) continue;
      for (long item = first; item < stop; ++item) work_.task(work_.context, item, scratch);
    }
    open_ = false;
  }

  Work work_{};
  std::atomic<bool> claimed_{false}, open_{false};
  std::atomic<int> visitors_{0}, seats_{0};
  std::atomic<long> next_{0};
};

class Pool {
 public:
  std::atomic<int> callers{0};

  // Whether it ran `work`, which it does not if no helper can be spared.
  bool share(const Work& work) {
    const int helpers = std::max(work.threads - callers, 0);
    if (wanted_ != helpers) wanted_ = helpers;
    if (helpers == 0) return false;
    if (awake_ < helpers) wake(helpers);
    for (Job& job : jobs_) {
      if (!job.claim()) continue;
      job.open(work);
      job.finish();
      return true;
    }
    return false;
  }

 private:
  void wake(int helpers) {
    std::lock_guard lock(mutex_);
    while (awake_ < helpers && (awake_ < started_ || start_thread())) {
      ++awake_;
      ++calls_;
      called_.notify_one();
    }
  }

  // Signals are left to the program's own threads. If the system refuses a thread, the others do its share.
  bool start_thread() {
    if (refused_) return false;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this] { serve(); }).detach();
      ++started_;
    } catch (const std::system_error&) {
      refused_ = true;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return !refused_;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      called_.wait(lock, [this] { return calls_ > 0; });
      --calls_;
      lock.unlock();
      help_until_idle();
      lock.lock();
      --awake_;
    }
  }

  void help_until_idle() {
    using Clock = std::chrono::steady_clock;
    auto last_work = Clock::now();
    for (unsigned turn = 0; awake_ <= wanted_ && Clock::now() - last_work < kPatience; ++turn) {
      for (Job& job : jobs_) {
        if (job.help()) last_work = Clock::now(), turn = 0;
      }
      relax(turn);
    }
  }

  Job jobs_[kMostJobs];
  std::atomic<int> awake_{0}, wanted_{0};
  std::mutex mutex_;
  std::condition_variable called_;
  int started_ = 0, calls_ = 0;
  bool refused_ = false;
};

// Never destroyed, since its threads last as long as the process. A forked child has none of them, so starts afresh.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

long whole_lines(long floats) { return (floats + kLineFloats - 1) / kLineFloats * kLineFloats; }

}  // namespace

Team::Team(int threads) : threads_(std::max(threads, 1)) { ++pool->callers; }

Team::~Team() {
  --pool->callers;
  std::free(reserved_.block);
  std::free(held_.block);
}

// Not aligned_alloc: glibc cannot reuse such a block for the next of the same size, so its heap would grow by calls.
float* Team::Memory::make_room(long floats) {
  if (floats > capacity) {
    constexpr uintptr_t kLineBytes = kLineFloats * sizeof(float);
    std::free(block);
    block = std::malloc(floats * sizeof(float) + kLineBytes - 1);
    values = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(block) + kLineBytes - 1) & -kLineBytes);
    capacity = block ? floats : 0;
    if (!block) throw std::bad_alloc();
  }
  return values;
}

float* Team::reserve(long shared, long each) {
  shared_ = whole_lines(shared);
  each_ = whole_lines(each);
  return reserved_.make_room(shared_ + threads_ * each_);
}

float* Team::hold(long floats) { return held_.make_room(whole_lines(floats)); }

void Team::run(long count, long cost, Task task, const void* context) {
  const long least_items = std::max(kLeastShare / std::max(cost, 1L), 1L);
  float* scratch = reserved_.values + shared_;
  if (count > least_items && pool->share({task, context, count, least_items, threads_, scratch, each_})) return;
  for (long item = 0; item < count; ++item) task(context, item, scratch);
}

}  // namespace warpnet::cpu
