// Finds functions in a shared library that the process has already loaded.
#pragma once

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace ort_strategy {

// Both give null for what is not there. Only Windows does not also search the libraries that `library` depends on.
#ifdef _WIN32

inline void* loaded_library(const char* name) { return GetModuleHandleA(name); }

inline void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

#else

inline void* loaded_library(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

inline void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

#endif

}  // namespace ort_strategy
