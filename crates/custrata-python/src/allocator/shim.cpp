// The part of PyTorch's allocator that has to be C++: it throws, which Rust must not.
//
// It is built without PyTorch's headers, and finds the few symbols that it wants at run time. A
// mangled name spells out its signature, so a release that changes one has no such symbol, and only
// that convenience is lost.

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#ifdef __GLIBCXX__
// The headers of GCC 11 and later call this, which the libstdc++ of manylinux_2_28 lacks.
namespace std {
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
#endif

// These four types have the same layout in torch.rs.
struct Failure {
  bool is_out_of_memory;
  char message[1024];
};

struct Fallible {
  bool (*allocate)(size_t bytes, int device, void* stream, void** address, Failure*);
  bool (*set_fraction)(double fraction, int device, Failure*);
  bool (*available)(int device, size_t* bytes, Failure*);
};

struct CurrentStream {
  void* handle;
  bool is_known;
  bool is_torchs_own;
};

struct Restored {
  void* address;
  size_t bytes;
};

namespace {

// The layouts of PyTorch's SourceLocation, CUDAStream, Device, DataPtr and CheckpointDelta.
struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

struct TorchStream {
  int8_t device_type;
  int8_t device_index;
  int64_t id;
};

struct Device {
  int8_t type;
  int8_t index;
};

struct DataPtr {
  void* data;
  std::unique_ptr<void, void (*)(void*)> owner;
  Device device;
};

struct CheckpointDelta {
  std::vector<void*> freed;
  std::vector<DataPtr> allocated;
};

constexpr int8_t kCuda = 1;
// Several times the size of a c10::Error.
constexpr size_t kErrorBytes = 1024;

Fallible rust;
void* torch_library;
void (*construct_error)(void*, SourceLocation, std::string);
std::type_info* out_of_memory_type;
TorchStream (*current_stream)(int8_t);
void* (*handle_of)(const TorchStream*);
bool (*is_profiling)();
void (*report_usage)(void*, int64_t, size_t, size_t, Device);
void (*report_refusal)(int64_t, size_t, size_t, Device);
// Set once a checkpoint can be restored.
DataPtr (*allocate_owned)(void* allocator, size_t bytes);

// Blocks that the pool has allocated, and that PyTorch has yet to learn of.
thread_local std::vector<Restored> to_hand_over;
thread_local void* next_address;

template <typename Pointer>
void find(Pointer& pointer, const char* symbol) {
  pointer = reinterpret_cast<Pointer>(torch_library ? dlsym(torch_library, symbol) : nullptr);
}

// c10::OutOfMemoryError adds nothing to c10::Error but its name. It is what becomes
// torch.OutOfMemoryError, and what makes cuDNN try a smaller workspace.
[[noreturn]] void raise(const Failure& failure) {
  if (!failure.is_out_of_memory || !construct_error || !out_of_memory_type) {
    throw std::runtime_error(failure.message);
  }
  void* error = abi::__cxa_allocate_exception(kErrorBytes);
  try {
    construct_error(error, {"allocate", "custrata", 0}, failure.message);
  } catch (...) {
    abi::__cxa_free_exception(error);
    throw;
  }
  abi::__cxa_throw(error, out_of_memory_type,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

void cache_info(void* /* this */, int8_t device, size_t* largest_block) {
  Failure failure;
  if (!rust.available(device, largest_block, &failure)) raise(failure);
}

// Each block goes through PyTorch's own `allocate`, which notes it and gives it a deleter.
CheckpointDelta restore_checkpoint(void* allocator, int8_t /* device */, void* /* state */) {
  CheckpointDelta delta;
  for (const Restored& block : std::exchange(to_hand_over, {})) {
    next_address = block.address;
    try {
      delta.allocated.push_back(allocate_owned(allocator, block.bytes));
    } catch (...) {
      next_address = nullptr;
      throw;
    }
  }
  return delta;
}

[[noreturn]] void refuse_tracker() {
  throw std::runtime_error(
      "custrata's pool has no segments for NCCL to register; unset "
      "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK, or leave out custrata.torch.install()");
}

}  // namespace

extern "C" {

void custrata_shim_connect(Fallible fallible, const char* library) noexcept {
  rust = fallible;
  torch_library = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  find(construct_error,
       "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  find(out_of_memory_type, "_ZTIN3c1016OutOfMemoryErrorE");
  find(current_stream, "_ZN3c104cuda20getCurrentCUDAStreamEa");
  find(handle_of, "_ZNK3c104cuda10CUDAStream6streamEv");
  find(is_profiling, "_ZN3c1022memoryProfilingEnabledEv");
  find(report_usage, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
  find(report_refusal, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");
  allocate_owned = nullptr;
}

void* custrata_shim_allocate(size_t bytes, int device, void* stream) {
  if (next_address) return std::exchange(next_address, nullptr);
  void* address;
  Failure failure;
  if (!rust.allocate(bytes, device, stream, &address, &failure)) raise(failure);
  return address;
}

void custrata_shim_set_fraction(double fraction, int device) {
  Failure failure;
  if (!rust.set_fraction(fraction, device, &failure)) raise(failure);
}

CurrentStream custrata_shim_current_stream(int device) noexcept {
  if (!current_stream || !handle_of) return {};
  try {
    TorchStream stream = current_stream(static_cast<int8_t>(device));
    void* handle = handle_of(&stream);
    // The id of an external stream is its handle.
    return {handle, true, stream.id != reinterpret_cast<intptr_t>(handle)};
  } catch (...) {
    return {};
  }
}

bool custrata_shim_is_profiling() noexcept {
  return is_profiling && report_usage && report_refusal && is_profiling();
}

void custrata_shim_profile(void* address, int64_t change, size_t used, size_t reserved,
                           int index) noexcept {
  if (!report_usage || !report_refusal) return;
  Device device{kCuda, static_cast<int8_t>(index)};
  try {
    if (address) {
      report_usage(address, change, used, reserved, device);
    } else {
      report_refusal(change, used, reserved, device);
    }
  } catch (...) {
    // The profile lacks an event, which must not fail the allocation.
  }
}

bool custrata_shim_can_restore() noexcept { return allocate_owned; }

void custrata_shim_hand_over(const Restored* blocks, size_t count) noexcept {
  to_hand_over.assign(blocks, blocks + count);
}

#define PLUGGABLE "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"

// A pluggable allocator throws from the methods that it has no hooks for, so the installed one gets
// a copy of its vtable with ours in their place.
void custrata_shim_override_methods() noexcept {
  void**** installed;
  void* vtable;
  find(installed, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  find(vtable, "_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE");
  Dl_info info;
  void* symbol = nullptr;
  if (!installed || !*installed || !vtable) return;
  if (!dladdr1(vtable, &info, &symbol, RTLD_DL_SYMENT) || !symbol) return;

  void** begin = static_cast<void**>(vtable);
  void** end = begin + static_cast<const ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  void**& in_use = **installed;
  if (in_use < begin || in_use >= end) return;
  void** copy = new void*[end - begin];
  std::copy(begin, end, copy);
  auto replace = [&](const char* name, auto* ours) {
    void* theirs;
    find(theirs, name);
    if (!theirs || std::count(begin, end, theirs) != 1) return false;
    copy[std::find(begin, end, theirs) - begin] = reinterpret_cast<void*>(ours);
    return true;
  };
  // cuDNN's benchmark mode asks how large a workspace may be.
  replace(PLUGGABLE "9cacheInfoEaPm", cache_info);
  replace(PLUGGABLE
          "27attachAllocatorTraceTrackerESt8functionIFvRKN3c1022CachingDeviceAllocator10TraceEntryEEE",
          refuse_tracker);
  if (replace(PLUGGABLE
              "22setCheckpointPoolStateEaSt10shared_ptrIN3c104cuda20CUDACachingAllocator"
              "14AllocatorStateEE",
              restore_checkpoint)) {
    find(allocate_owned, PLUGGABLE "8allocateEm");
  }
  in_use = copy + (in_use - begin);
}

}  // extern "C"
