#include "pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "team.h"

namespace dgcn {
namespace {

constexpr Index kHugePage = Index{2} << 20;
constexpr Index kGranule = Index{64} << 10;  // a multiple of every common page size
constexpr Index kIdleRequests = 1024;        // a buffer that this many requests passed over goes back to the system

void* map(Index bytes) {
  const Index margin = bytes >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes + margin, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (margin == 0) return mapped;
  char* start = static_cast<char*>(mapped);
  const Index lead = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, margin - lead);
  advise_huge_pages(start + lead, bytes);
  return start + lead;
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const Index lead = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (bytes - lead < kHugePage) return;
  madvise(static_cast<char*>(data) + lead, (bytes - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Pool::~Pool() {
  for (const Buffer& buffer : buffers_) munmap(buffer.data, buffer.capacity);
}

void* Pool::take(Index bytes) {
  const Index granule = bytes >= 4 * kHugePage ? kHugePage : kGranule;
  bytes = round_up(std::max<Index>(bytes, 1), granule);
  const std::lock_guard<std::mutex> lock(mutex_);
  ++clock_;
  while (release_oldest(clock_ - kIdleRequests)) continue;

  void* data = nullptr;
  if (Buffer* buffer = nearest_idle(bytes)) {
    buffer->busy = true;
    buffer->bytes = std::max(buffer->bytes, bytes);
    data = buffer->data;
  } else {
    buffers_.reserve(buffers_.size() + 1);
    Index capacity = round_up(bytes + bytes / 2, granule);
    while (!(data = map(capacity))) {
      if (capacity == bytes && !release_oldest(clock_)) throw std::bad_alloc();
      capacity = bytes;
    }
    buffers_.push_back({data, bytes, capacity, clock_, true});
  }
  most_busy_ = std::max(most_busy_, total(true));
  while (total(false) > most_busy_ + most_busy_ / 4 + kSlack && release_oldest(clock_)) continue;
  return data;
}

// The smallest that is large enough but not half as large again, or else the largest that can grow to the size.
Pool::Buffer* Pool::nearest_idle(Index bytes) {
  const auto distance = [&](const Buffer& buffer) {
    return buffer.bytes >= bytes ? buffer.bytes - bytes : 2 * bytes - buffer.bytes;
  };
  Buffer* nearest = nullptr;
  for (Buffer& buffer : buffers_) {
    const bool fits = !buffer.busy && buffer.capacity >= bytes && buffer.bytes <= bytes + bytes / 2;
    if (fits && (!nearest || distance(buffer) < distance(*nearest))) nearest = &buffer;
  }
  return nearest;
}

void Pool::give(void* data) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (Buffer& buffer : buffers_) {
    if (buffer.data != data) continue;
    buffer.busy = false;
    buffer.last_use = clock_;
  }
}

void Pool::make_room(Index bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const Index wanted = total(false) - bytes;
  while (total(false) > wanted && release_oldest(clock_ + 1)) continue;
}

Index Pool::held_bytes() {
  const std::lock_guard<std::mutex> lock(mutex_);
  return total(false);
}

Index Pool::total(bool busy_only) const {
  Index bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.busy || !busy_only ? buffer.bytes : 0;
  return bytes;
}

bool Pool::release_oldest(Index used_before) {
  Buffer* oldest = nullptr;
  for (Buffer& buffer : buffers_) {
    if (!buffer.busy && buffer.last_use < (oldest ? oldest->last_use : used_before)) oldest = &buffer;
  }
  if (!oldest) return false;
  munmap(oldest->data, oldest->capacity);
  *oldest = buffers_.back();
  buffers_.pop_back();
  return true;
}

}  // namespace dgcn
