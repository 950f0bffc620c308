#include "cuda/interop/symbols.h"

#include <stdexcept>
#include <string>

#include "platform/loaded_library.h"

namespace ort_strategy::cuda {

Symbols find_symbols(const char* library) {
  // Never closed: blocks are released through these functions until the process ends.
  void* handle = loaded_library(library);
  if (!handle) throw std::runtime_error(std::string(library) + " is not loaded");

  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find_symbol(handle, name));
    if (!function) throw std::runtime_error(std::string(library) + " lacks " + name);
  };
  Symbols symbols;
#define FIND(name) find(symbols.name, #name)
  FIND(aoti_torch_cuda_caching_allocator_raw_alloc);
  FIND(aoti_torch_cuda_caching_allocator_raw_delete);
  FIND(aoti_torch_get_current_cuda_stream);
  FIND(cudaEventCreateWithFlags);
  FIND(cudaEventDestroy);
  FIND(cudaEventRecord);
  FIND(cudaStreamWaitEvent);
  FIND(cudaStreamSynchronize);
  FIND(cudaGetErrorString);
#undef FIND
  return symbols;
}

}  // namespace ort_strategy::cuda
