#include "ort/errors.h"

#include <stdexcept>
#include <string>

namespace ort_strategy {

void check(abi::Status* status) {
  if (!status) return;
  const std::runtime_error error(abi::GetErrorMessage(status));
  abi::ReleaseStatus(status);
  throw error;
}

void fail(const char* message) { throw std::invalid_argument(message); }

void fail_index(int64_t index, int64_t size) {
  throw std::out_of_range("index out of range: " + std::to_string(index) + " is not in [0, " + std::to_string(size) +
                          ")");
}

}  // namespace ort_strategy
