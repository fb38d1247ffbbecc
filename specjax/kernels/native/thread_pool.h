// A pool for jobs that last tens of microseconds and follow one another closely.
//
// Waking a sleeping thread takes as long as a draft model's matmul, and OpenMP can only spin
// without yielding (which starves XLA's threads) or sleep. Here idle workers yield for a while
// before they sleep, and the caller works too, so it never waits for a worker to wake.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace specjax {

class ThreadPool {
 public:
  using Body = std::function<void(int64_t begin, int64_t end)>;

  // `threads` counts the caller. Workers are never joined, so a pool must never be destroyed.
  explicit ThreadPool(int threads) : threads_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this] { Work(); }).detach();
  }

  // Calls `body` on ranges that cover [0, count), each at least `grain` long but for the last.
  void Run(int64_t count, int64_t grain, const Body& body) {
    std::unique_lock<std::mutex> owner(in_use_, std::defer_lock);
    if (threads_ == 1 || count <= grain || !owner.try_lock()) return body(0, count);
    body_ = &body;
    count_ = count;
    grain_ = grain;
    unfinished_ = count;
    unclaimed_ = count;  // Publishes the job.
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Drain();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kPatience{1000};

  // Claims shrink as the job runs out: long streams of memory first, an even finish last.
  void Drain() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      const int64_t size = std::min(left, std::max<int64_t>(grain_, left / (2 * threads_)));
      if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
      (*body_)(count_ - left, count_ - left + size);
      unfinished_ -= size;
    }
  }

  [[noreturn]] void Work() {
    for (;;) {
      Drain();
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      if (unclaimed_ == 0) wake_.wait(lock);
      --sleepers_;
    }
  }

  const int threads_;
  const Body* body_ = nullptr;  // With count_, read only while holding a claim.
  int64_t count_ = 0;
  std::atomic<int64_t> grain_{1}, unclaimed_{0}, unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex in_use_, sleep_;
  std::condition_variable wake_;
};

}  // namespace specjax
