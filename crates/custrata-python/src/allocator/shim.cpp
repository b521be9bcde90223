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
#include <stdexcept>
#include <string>
#include <typeinfo>

// These three are as in torch.rs.
struct Failure {
  bool is_out_of_memory;
  char message[1024];
};

struct Fallible {
  bool (*allocate)(size_t bytes, int device, void* stream, void** address, Failure*);
  bool (*set_fraction)(double fraction, int device, Failure*);
  bool (*room)(int device, size_t* bytes, Failure*);
};

struct CurrentStream {
  void* handle;
  bool is_known;
  bool is_torchs_own;
};

namespace {

// The layouts of c10::SourceLocation and c10::cuda::CUDAStream.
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

// Several times the size of a c10::Error.
constexpr size_t kErrorBytes = 1024;

Fallible rust;
void* torch_library;
void (*construct_error)(void*, SourceLocation, std::string);
std::type_info* out_of_memory_type;
TorchStream (*current_stream)(int8_t);
void* (*handle_of)(const TorchStream*);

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
  if (!rust.room(device, largest_block, &failure)) raise(failure);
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
}

void* custrata_shim_allocate(size_t bytes, int device, void* stream) {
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

// cuDNN's benchmark mode asks the allocator how large a workspace may be. A pluggable allocator has
// no hook for that and throws, so the installed one gets a copy of its vtable with our answer.
bool custrata_shim_answer_cache_info() noexcept {
  void**** installed;
  void *vtable, *refusal;
  find(installed, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  find(vtable, "_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE");
  find(refusal, "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator9cacheInfoEaPm");
  Dl_info info;
  void* symbol = nullptr;
  if (!installed || !*installed || !vtable || !refusal) return false;
  if (!dladdr1(vtable, &info, &symbol, RTLD_DL_SYMENT) || !symbol) return false;

  void** begin = static_cast<void**>(vtable);
  void** end = begin + static_cast<const ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  void**& in_use = **installed;
  if (in_use < begin || in_use >= end || std::count(begin, end, refusal) != 1) return false;
  void** copy = new void*[end - begin];
  std::replace_copy(begin, end, copy, refusal, reinterpret_cast<void*>(cache_info));
  in_use = copy + (in_use - begin);
  return true;
}

}  // extern "C"
