// Background work on a bounded number of threads. A task that is still queued when its result is
// wanted runs at once, so tasks can wait for each other however few the threads are.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace jcc {

// It must outlive its threads, which end when the queue is empty.
class TaskPool {
 public:
  explicit TaskPool(int threads) : idle_(threads) {}

  void add(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    if (idle_ == 0) return;
    std::thread([this] {
      while (std::function<void()> work = next()) work();
    }).detach();
    --idle_;
  }

 private:
  std::function<void()> next() {
    std::lock_guard lock(mutex_);
    if (queue_.empty()) {
      ++idle_;
      return nullptr;
    }
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
  int idle_;
};

template <typename Result>
class Task {
 public:
  template <typename Work>
  Task(TaskPool& pool, Work work) : state_(std::make_shared<State>(std::move(work))) {
    pool.add([state = std::weak_ptr(state_)] {
      if (auto wanted = state.lock(); wanted && wanted->claim()) wanted->work();
    });
  }

  bool ready() const {
    return state_->result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  void wait() const {
    // Not on the caller's own thread, whose stack may be too small for a compiler.
    if (state_->claim()) std::thread(std::ref(state_->work)).join();
    state_->result.wait();
  }

  // Throws what the work threw.
  Result& get() const {
    wait();
    return *state_->result.get();
  }

 private:
  struct State {
    template <typename Work>
    explicit State(Work make) : work([make] { return std::make_unique<Result>(make()); }) {}
    bool claim() { return !claimed.exchange(true); }

    std::packaged_task<std::unique_ptr<Result>()> work;
    std::shared_future<std::unique_ptr<Result>> result = work.get_future();
    std::atomic<bool> claimed = false;
  };
  std::shared_ptr<State> state_;
};

}  // namespace jcc
