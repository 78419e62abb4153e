// One caller's use of the process's pool of threads.
#pragma once

namespace warpnet::cpu {

// The caller always works, and the pool's threads help it while there are more cores than callers.
// An item's result never depends on which thread computes it, or on how many there are.
class Team {
 public:
  using Task = void (*)(const void* context, long item, float* scratch);

  explicit Team(int threads);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int threads() const { return threads_; }

  // Makes room for `shared` floats, which it returns, and `each` for every thread. What was there is lost.
  float* reserve(long shared, long each);

  // As `reserve`, for memory that outlasts calls of that.
  float* hold(long floats);

  // Runs `task` on the items from 0 to `count`, each of about `cost` multiply-adds. A task must not throw.
  void run(long count, long cost, Task task, const void* context);

 private:
  struct Memory {
    void* block = nullptr;
    float* values = nullptr;  // the block's first whole cache line
    long capacity = 0;
    float* make_room(long floats);
  };

  int threads_;
  Memory reserved_, held_;
  long shared_ = 0, each_ = 0;
};

}  // namespace warpnet::cpu
