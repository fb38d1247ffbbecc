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
#include <vector>

namespace specjax {

class ThreadPool {
 public:
  using Body = std::function<void(int64_t begin, int64_t end)>;

  // `threads` counts the caller. Workers are never joined, so a pool must never be destroyed.
  explicit ThreadPool(int threads) : threads_(threads), shares_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this, i] { Work(i); }).detach();
  }

  // Calls `body` on ranges that cover [0, count), none of them much shorter than `grain`.
  void Run(int64_t count, int64_t grain, const Body& body) {
    std::unique_lock<std::mutex> owner(in_use_, std::defer_lock);
    if (threads_ == 1 || count <= grain || count > UINT32_MAX || !owner.try_lock()) {
      return body(0, count);
    }
    body_ = &body;
    grain_ = grain;
    unfinished_ = count;
    const int64_t parts = std::min<int64_t>(threads_, (count + grain - 1) / grain);
    for (int64_t i = 0; i < parts; ++i) {
      shares_[i].left = {uint32_t(count * i / parts), uint32_t(count * (i + 1) / parts)};
    }
    ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Drain(0);
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kPatience{1000};

  struct alignas(8) Range {
    uint32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> left{Range{0, 0}};
  };

  // A thread goes through its own share in order, so that what it has prefetched is what it reads
  // next. Then it takes from the ends of the others'. Claims halve, for an even finish.
  void Drain(int self) {
    for (int i = 0; i < threads_; ++i) {
      std::atomic<Range>& share = shares_[(self + i) % threads_].left;
      for (Range left = share; left.begin < left.end; left = share) {
        const int64_t all = left.end - left.begin;
        const uint32_t size = std::min(all, std::max<int64_t>(grain_, all / 2));
        const uint32_t begin = i == 0 ? left.begin : left.end - size;
        const Range rest = i == 0 ? Range{begin + size, left.end} : Range{left.begin, begin};
        if (!share.compare_exchange_weak(left, rest)) continue;
        (*body_)(begin, begin + size);
        unfinished_ -= size;
      }
    }
  }

  [[noreturn]] void Work(int self) {
    for (;;) {
      const int64_t seen = jobs_;
      Drain(self);
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (jobs_ == seen && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (jobs_ != seen) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      if (jobs_ == seen) wake_.wait(lock);
      --sleepers_;
    }
  }

  const int threads_;
  std::vector<Share> shares_;
  const Body* body_ = nullptr;  // Read only while holding a claim.
  std::atomic<int64_t> grain_{1}, jobs_{0}, unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex in_use_, sleep_;
  std::condition_variable wake_;
};

}  // namespace specjax
