// Stands in for PyTorch's libraries: the symbols that the shim looks for, and a caller that catches.

#include <cstdint>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace c10 {

struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

struct Error : std::exception {
  Error(SourceLocation, std::string);
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
};
Error::Error(SourceLocation, std::string text) : message(text) {}

struct OutOfMemoryError : Error {};

struct Device {
  int8_t type, index;
};

struct DataPtr {
  void* data;
  std::unique_ptr<void, void (*)(void*)> owner;
  Device device;
};

// A line for each report to the profiler, which is on while this is not empty.
std::string profile;
bool memoryProfilingEnabled() { return !profile.empty(); }
void reportMemoryUsageToProfiler(void*, int64_t bytes, size_t used, size_t, Device device) {
  profile += std::to_string(bytes) + " of " + std::to_string(used) + " on " +
             std::to_string(device.type) + ":" + std::to_string(device.index) + "\n";
}
void reportOutOfMemoryToProfiler(int64_t bytes, size_t, size_t, Device) {
  profile += "refused " + std::to_string(bytes) + "\n";
}

namespace cuda {

namespace CUDACachingAllocator {
struct AllocatorState;
struct CheckpointDelta {
  std::vector<void*> freed;
  std::vector<DataPtr> allocated;
};
}  // namespace CUDACachingAllocator

struct CUDAStream {
  void* stream() const;
  int8_t device_type, device_index;
  int64_t id;
};

thread_local intptr_t current_handle;
thread_local bool is_external;

void* CUDAStream::stream() const { return reinterpret_cast<void*>(current_handle); }
CUDAStream getCurrentCUDAStream(int8_t device) {
  return {1, device, is_external ? current_handle : 3};
}

}  // namespace cuda
}  // namespace c10

namespace torch::cuda::CUDAPluggableAllocator {

using namespace c10::cuda::CUDACachingAllocator;

void* (*allocate_hook)(size_t, int, intptr_t);

struct CUDAPluggableAllocator {
  virtual size_t before() { return 0; }
  virtual void cacheInfo(int8_t, size_t*);
  virtual c10::DataPtr allocate(size_t);
  virtual CheckpointDelta setCheckpointPoolState(int8_t, std::shared_ptr<AllocatorState>);
} plugged;
c10::DataPtr CUDAPluggableAllocator::allocate(size_t bytes) {
  void* address = allocate_hook(bytes, 0, c10::cuda::current_handle);
  return {address, {address, [](void*) {}}, {1, 0}};
}
CheckpointDelta CUDAPluggableAllocator::setCheckpointPoolState(int8_t,
                                                               std::shared_ptr<AllocatorState>) {
  throw std::runtime_error("no hook");
}
void CUDAPluggableAllocator::cacheInfo(int8_t, size_t*) { throw std::runtime_error("no hook"); }

}  // namespace torch::cuda::CUDAPluggableAllocator

namespace c10::cuda::CUDACachingAllocator {
torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator* allocator;
}

extern "C" {

// The type and the text of what the last call caught.
thread_local char caught[2048];
const char* last_caught() { return caught; }

void set_current_stream(intptr_t handle, bool is_external) {
  c10::cuda::current_handle = handle;
  c10::cuda::is_external = is_external;
}

void change_allocator() {
  using torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;
  c10::cuda::CUDACachingAllocator::allocator = new CUDAPluggableAllocator;
}

void* allocate(void* (*hook)(size_t, int, intptr_t), size_t bytes, int device) {
  caught[0] = 0;
  try {
    return hook(bytes, device, c10::cuda::current_handle);
  } catch (const c10::OutOfMemoryError& error) {
    snprintf(caught, sizeof caught, "OutOfMemoryError: %s", error.what());
  } catch (const std::exception& error) {
    snprintf(caught, sizeof caught, "RuntimeError: %s", error.what());
  }
  return nullptr;
}

const char* profile_so_far() { return c10::profile.c_str(); }
void set_profile(const char* text) { c10::profile = text; }

// Writes the addresses that it was given, and returns their number.
size_t restore_checkpoint(void* (*hook)(size_t, int, intptr_t), void** addresses) {
  torch::cuda::CUDAPluggableAllocator::allocate_hook = hook;
  auto delta = c10::cuda::CUDACachingAllocator::allocator->setCheckpointPoolState(0, nullptr);
  for (auto& block : delta.allocated) *addresses++ = block.owner.get();
  return delta.allocated.size();
}

size_t largest_workspace(int device) {
  size_t bytes = c10::cuda::CUDACachingAllocator::allocator->before();
  c10::cuda::CUDACachingAllocator::allocator->cacheInfo(device, &bytes);
  return bytes;
}

}  // extern "C"
