// Large buffers that are kept mapped between uses, since faulting in a page costs more than filling it.
#pragma once

#include <mutex>
#include <vector>

#include "api.h"

namespace dgcn {

// Holds at most a quarter more than the most that was ever in use at once, plus kSlack.
class Pool {
 public:
  static constexpr Index kSlack = Index{64} << 20;

  Pool() = default;
  Pool(const Pool&) = delete;
  ~Pool();

  // Aligned to a cache line.
  void* take(Index bytes);
  void give(void* data);
  // Gives back idle buffers, the oldest first, until this many bytes have gone or none is left.
  void make_room(Index bytes);
  Index held_bytes();

 private:
  struct Buffer {
    void* data;
    Index bytes;     // the most that was ever asked of it
    Index capacity;  // addresses to grow into, which cost nothing until touched
    Index last_use;
    bool busy;
  };

  Buffer* nearest_idle(Index bytes);
  Index total(bool busy_only) const;
  bool release_oldest(Index used_before);

  std::mutex mutex_;
  std::vector<Buffer> buffers_;
  Index clock_ = 0, most_busy_ = 0;
};

template <class Element>
class Scratch {
 public:
  Scratch(Pool& pool, Index count)
      : data(static_cast<Element*>(pool.take(count * static_cast<Index>(sizeof(Element))))), pool_(pool) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { pool_.give(data); }

  Element* const data;

 private:
  Pool& pool_;
};

// Asks for huge pages under memory that has not been touched yet, where the system has them.
void advise_huge_pages(void* data, Index bytes);

}  // namespace dgcn
