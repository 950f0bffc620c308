// Exports the C symbols of torch's CUDA library and of the CUDA runtime that csrc/cuda uses, and logs each call.

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace {

std::string calls, taken, failing;
intptr_t streams[2], events;
bool throws;

int called(const std::string& name, const std::string& details = "") {
  calls += name + details + "\n";
  if (name != failing) return 0;
  if (throws) throw std::runtime_error(name + " threw");
  return 700;
}

std::string word(intptr_t number) { return " " + std::to_string(number); }

}  // namespace

extern "C" {

const char* stand_in_take_calls() {
  taken = calls;
  calls.clear();
  events = 0;
  return taken.c_str();
}

void stand_in_set_stream(int device, int stream) { streams[device] = stream; }

void stand_in_fail(const char* name, bool by_throwing) {
  failing = name;
  throws = by_throwing;
}

int32_t aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** block) {
  if (called("alloc", word(bytes))) return 1;
  *block = std::malloc(bytes);
  return 0;
}

int32_t aoti_torch_cuda_caching_allocator_raw_delete(void* block) {
  std::free(block);
  return called("delete");
}

int32_t aoti_torch_get_current_cuda_stream(int32_t device, intptr_t* stream) {
  if (device >= 2) return 1;
  *stream = streams[device];
  return 0;
}

int cudaEventCreateWithFlags(intptr_t* event, unsigned flags) { return called("create", word(*event = ++events) + word(flags)); }
int cudaEventDestroy(intptr_t event) { return called("destroy", word(event)); }
int cudaEventRecord(intptr_t event, intptr_t stream) { return called("record", word(event) + " on" + word(stream)); }
int cudaStreamWaitEvent(intptr_t stream, intptr_t event, unsigned) { return called("wait", word(event) + " on" + word(stream)); }
int cudaStreamSynchronize(intptr_t stream) { return called("synchronize", word(stream)); }
const char* cudaGetErrorString(int) { return "an illegal memory access was encountered"; }
}
