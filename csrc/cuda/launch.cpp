// Generated kernels, on torch's current stream. ort_strategy/backends/cuda/launch.py writes the record:
//
//   the addresses of cuLaunchKernel and of torch's function for the current stream; the device's type and index
//   what `pack` takes for each input
//   the count of outputs and of buffers, and for each buffer its dtype, rank and sizes; the outputs come first
//   the count of launches, and for each: the kernel; the grid's and the block's x and y; a count, and that many
//       positions among the inputs and buffers; a count, and that many numbers
#include <stdexcept>

#include "cuda/values.h"

namespace ort_strategy::cuda {
namespace {

using LaunchKernel = int(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                         unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                         void** extra);
using CurrentStream = int32_t(int32_t device, void** stream);

void launch(Record& record, LaunchKernel* launch_kernel, void* stream, std::vector<void*>& addresses) {
  void* const kernel = reinterpret_cast<void*>(record.take());
  const torch::Sizes grid = record.take(2), block = record.take(2);
  std::vector<void*> parameters;
  for (const int64_t position : record.take(record.take())) parameters.push_back(&addresses.at(position));
  for (const int64_t& number : record.take(record.take())) parameters.push_back(const_cast<int64_t*>(&number));
  if (const int status =
          launch_kernel(kernel, grid[0], grid[1], 1, block[0], block[1], 1, 0, stream, parameters.data(), nullptr))
    throw std::runtime_error("CUDA error " + std::to_string(status) + " at the launch of a generated kernel");
}

class Launch : public TableNode {
 public:
  using TableNode::TableNode;

 private:
  std::vector<torch::Tensor> compute(Record& record, std::vector<torch::Tensor> inputs) const override {
    auto* const launch_kernel = reinterpret_cast<LaunchKernel*>(record.take());
    auto* const current_stream = reinterpret_cast<CurrentStream*>(record.take());
    const torch::Device device{static_cast<int32_t>(record.take()), static_cast<int32_t>(record.take())};
    void* stream;
    torch::check(current_stream(device.index, &stream));

    std::vector<void*> addresses;
    for (torch::Tensor& input : inputs) {
      require(input.device() == device, "a tensor is on another device than the graph was exported for");
      pack(record, input);
      addresses.push_back(input.data());
    }
    const int64_t outputs = record.take();
    std::vector<torch::Tensor> buffers;
    for (int64_t left = record.take(); left > 0; --left) {
      const int64_t dtype = record.take();
      buffers.push_back(torch::Tensor::empty(record.take(record.take()), dtype, device));
      addresses.push_back(buffers.back().data());
    }
    for (int64_t left = record.take(); left > 0; --left) launch(record, launch_kernel, stream, addresses);
    // torch's allocator hands the others out again only to work that comes later on this stream.
    buffers.erase(buffers.begin() + outputs, buffers.end());
    return buffers;
  }
};

const bool registered = (register_operator<Launch>("Launch"), true);

}  // namespace
}  // namespace ort_strategy::cuda
