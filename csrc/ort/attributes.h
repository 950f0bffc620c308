// The attributes of a node.
#pragma once

#include <string>
#include <vector>

#include "ort/abi.h"

namespace ort_strategy {

// T is int64_t, float, std::string, std::vector<int64_t> or std::vector<float>.
class Attributes {
 public:
  explicit Attributes(const abi::KernelInfo* info) : info_(info) {}

  template <class T>
  T get(const char* name) const {
    T value{};
    if (!read(name, value)) fail_missing(name);
    return value;
  }

  template <class T>
  T get(const char* name, T fallback) const {
    read(name, fallback);
    return fallback;
  }

 private:
  bool read(const char* name, int64_t& value) const;
  bool read(const char* name, float& value) const;
  bool read(const char* name, std::string& value) const;
  bool read(const char* name, std::vector<int64_t>& value) const;
  bool read(const char* name, std::vector<float>& value) const;
  [[noreturn]] static void fail_missing(const char* name);

  const abi::KernelInfo* info_;
};

}  // namespace ort_strategy
