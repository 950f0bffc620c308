#include "torch/shim.h"

#include <optional>

#include "ort/errors.h"
#include "platform/loaded_library.h"

namespace ort_strategy::torch {
namespace {

std::optional<Shim> connected;

}  // namespace

const Shim& shim() {
  require(connected.has_value(), "the library is not connected to torch");
  return *connected;
}

void check(int32_t status) { require(status == 0, "a call of torch's C interface failed"); }

// Looks in a library that is loaded. Gives the name of what is missing, or else null.
ORT_STRATEGY_EXPORT const char* ort_strategy_connect_torch(const char* library) noexcept {
  void* const handle = loaded_library(library);
  if (!handle) return library;
  Shim found;
#define FIND(name, ...) \
  if (!(found.name = reinterpret_cast<decltype(found.name)>(find_symbol(handle, #name)))) return #name;
  ORT_STRATEGY_SHIM(FIND)
#undef FIND
  connected = found;
  return nullptr;
}

}  // namespace ort_strategy::torch
