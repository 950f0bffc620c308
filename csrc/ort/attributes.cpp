#include "ort/attributes.h"

#include <stdexcept>

#include "ort/errors.h"

namespace ort_strategy {
namespace {

bool succeeded(abi::Status* status) {
  if (status) abi::ReleaseStatus(status);
  return !status;
}

template <class Entry, class Sequence>
bool read_sequence(Entry entry, const abi::KernelInfo* info, const char* name, Sequence& value) {
  size_t length = 0;
  if (!succeeded(entry(info, name, nullptr, &length))) return false;
  value.resize(length);
  if (length > 0) check(entry(info, name, value.data(), &length));
  return true;
}

}  // namespace

bool Attributes::read(const char* name, int64_t& value) const {
  return succeeded(abi::KernelInfoGetAttribute_int64(info_, name, &value));
}

bool Attributes::read(const char* name, float& value) const {
  return succeeded(abi::KernelInfoGetAttribute_float(info_, name, &value));
}

bool Attributes::read(const char* name, std::string& value) const {
  if (!read_sequence(abi::KernelInfoGetAttribute_string, info_, name, value)) return false;
  value.pop_back();  // The length counted the terminator.
  return true;
}

bool Attributes::read(const char* name, std::vector<int64_t>& value) const {
  return read_sequence(abi::KernelInfoGetAttributeArray_int64, info_, name, value);
}

bool Attributes::read(const char* name, std::vector<float>& value) const {
  return read_sequence(abi::KernelInfoGetAttributeArray_float, info_, name, value);
}

void Attributes::fail_missing(const char* name) {
  throw std::invalid_argument(std::string("the attribute '") + name + "' is missing or has the wrong type");
}

}  // namespace ort_strategy
