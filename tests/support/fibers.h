// A block's threads as coroutines. Each runs until it has to wait, so a missing barrier shows on
// every run, and a wait that never ends is known at once.
#pragma once

// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace {

class Fibers {
 public:
  // Each fiber calls body(argument) once for each `run`.
  Fibers(int count, void (*body)(void*), void* argument)
      : count_(count), body_(body), argument_(argument) {
    active = this;
    stacks_ = static_cast<char*>(
        mmap(nullptr, count * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (current_ = 0; current_ < count; ++current_) start();
  }
  ~Fibers() { munmap(stacks_, count_ * STACK); }

  // Calls select(i) before fiber i goes on. False if some of them wait for ever.
  bool run(bool backwards, void (*select)(int)) {
    ++runs_;
    live = count_;
    for (bool moved = true; moved && live;) {
      moved = false;
      for (int i = 0; i < count_; ++i) {
        Fiber& fiber = fibers_[current_ = backwards ? count_ - 1 - i : i];
        if (*fiber.watched == fiber.seen) continue;
        moved = true;
        select(current_);
        jump(scheduler_, fiber.place);
      }
    }
    return !live;
  }

  void wait_for_change(const int& counter) {
    Fiber& fiber = fibers_[current_];
    fiber.watched = &counter, fiber.seen = counter;
    jump(fiber.place, scheduler_);
  }

  static inline Fibers* active;
  int live;  // Those that have not returned from the body.

 private:
  static constexpr size_t STACK = 1 << 17;

  struct Fiber {
    jmp_buf place;
    const int* watched;
    int seen;
  };

  // Not swapcontext, which makes a system call each time.
  static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
  }

  void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks_ + current_ * STACK, .ss_size = STACK};
    makecontext(&context, serve, 0);
    if (!_setjmp(scheduler_)) setcontext(&context);
  }

  static void serve() {
    for (;; --active->live) {
      active->wait_for_change(active->runs_);
      active->body_(active->argument_);
    }
  }

  int count_, current_, runs_ = 0;
  void (*body_)(void*);
  void* argument_;
  char* stacks_;
  jmp_buf scheduler_;
  Fiber fibers_[1024];
};

struct Rendezvous {
  int arrived, round;

  void release_if_complete(int expected) {
    if (arrived == expected) arrived = 0, ++round;
  }

  void arrive_and_wait(int expected) {
    ++arrived;
    release_if_complete(expected);
    if (arrived) Fibers::active->wait_for_change(round);
  }
};

}  // namespace
