#include "team.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include <thread>
#include <vector>
#endif

namespace dgcn {
namespace {

using Enter = void (*)(const void*, Worker&);

void work(Team& team, int number, int size, Enter enter, const void* body) {
  Worker worker(team, number, size);
  enter(body, worker);
}

#ifdef _OPENMP

void start(Team& team, int threads, Enter enter, const void* body) {
#pragma omp parallel num_threads(threads)
  work(team, omp_get_thread_num(), omp_get_num_threads(), enter, body);
}

#else

void start(Team& team, int threads, Enter enter, const void* body) {
  std::vector<std::thread> others;
  others.reserve(threads);
  {
    // The lock holds the others back until the team's size is known.
    const std::lock_guard<std::mutex> starting(team.mutex);
    try {
      for (; team.size < threads; ++team.size) {
        others.emplace_back([&team, number = team.size, enter, body] {
          {
            const std::lock_guard<std::mutex> started(team.mutex);
          }
          work(team, number, team.size, enter, body);
        });
      }
    } catch (const std::exception&) {
      // The system has no more threads to give, so a smaller team does the work.
    }
  }
  work(team, 0, team.size, enter, body);
  for (std::thread& other : others) other.join();
}

#endif

}  // namespace

void Team::meet() {
#ifdef _OPENMP
#pragma omp barrier
#else
  std::unique_lock<std::mutex> lock(mutex);
  if (++waiting == size) {
    waiting = 0;
    ++round;
    released.notify_all();
  } else {
    released.wait(lock, [this, joined = round] { return round != joined; });
  }
#endif
}

void run_team(int threads, Enter enter, const void* body) {
  Team team;
  if (threads > 1) {
    start(team, threads, enter, body);
  } else {
    work(team, 0, 1, enter, body);
  }
  if (team.status != kDone) throw static_cast<Status>(team.status.load());
}

}  // namespace dgcn
