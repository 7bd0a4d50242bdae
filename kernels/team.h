// Threads: OpenMP's, which torch shares, or plain ones where the build has no OpenMP.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <new>

#include "api.h"

namespace dgcn {

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

// How many of `threads` are worth waking for about this many cycles of work.
inline int threads_for(Index cycles, int threads) {
  constexpr Index kCyclesPerThread = 20000;
  return static_cast<int>(std::clamp<Index>(cycles / kCyclesPerThread, 1, threads));
}

struct Team {
  int size = 1;  // of a team of plain threads
  std::atomic<int> status{kDone};
  alignas(64) std::atomic<Index> tickets{0};
  std::mutex mutex;
  std::condition_variable released;
  int waiting = 0;
  Index round = 0;

  void meet();
};

class Worker {
 public:
  Worker(Team& team, int number, int size) : number(number), team_size(size), team_(team) {}

  // Runs a task unless another has failed, and records its failure.
  template <class Task>
  void attempt(const Task& task) {
    if (team_.status.load(std::memory_order_relaxed) != kDone) return;
    try {
      task();
    } catch (Status status) {
      team_.status = status;
    } catch (const std::bad_alloc&) {
      team_.status = kOutOfMemory;
    }
  }

  // Runs task(0) to task(count − 1), each on whichever worker is free, and returns when all have ended.
  template <class Task>
  void share(Index count, const Task& task) {
    for (Index index; (index = team_.tickets.fetch_add(1, std::memory_order_relaxed) - first_ticket_) < count;) {
      attempt([&] { task(index); });
    }
    first_ticket_ += count + team_size;  // every worker drew one ticket too many
    if (team_size > 1) team_.meet();
  }

  // The same for task(first, last) over ranges of `step` items.
  template <class Task>
  void share_ranges(Index count, Index step, const Task& task) {
    share(ceil_div(count, step), [&](Index index) { task(index * step, std::min(count, (index + 1) * step)); });
  }

  const int number, team_size;

 private:
  Team& team_;
  Index first_ticket_ = 0;
};

void run_team(int threads, void (*enter)(const void*, Worker&), const void* body);

// Runs body(worker) on at most `threads` threads. Only its tasks may throw; their Status is rethrown here.
template <class Body>
void in_team(int threads, const Body& body) {
  run_team(threads, [](const void* erased, Worker& worker) { (*static_cast<const Body*>(erased))(worker); }, &body);
}

template <class Task>
void for_tasks(int threads, Index count, const Task& task) {
  in_team(static_cast<int>(std::min<Index>(threads, count)), [&](Worker& worker) { worker.share(count, task); });
}

// Runs task(first, last) over ranges of rows that cost about `cycles` each.
template <class Task>
void for_rows(int threads, Index rows, Index cycles, const Task& task) {
  constexpr Index kBriefCycles = 1 << 20;
  threads = threads_for(rows * cycles, threads);
  in_team(threads, [&](Worker& worker) {
    if (rows * cycles > threads * kBriefCycles) {
      return worker.share_ranges(rows, std::min<Index>(ceil_div(rows, 8 * threads), 4096), task);
    }
    // A brief job's rows are in some core's cache, and fixed shares find them there again.
    const Index number = worker.number, size = worker.team_size;
    worker.attempt([&] { task(rows * number / size, rows * (number + 1) / size); });
  });
}

}  // namespace dgcn
