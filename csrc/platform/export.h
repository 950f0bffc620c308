// Marks a function that Python or ONNX Runtime looks up by name. Everything else is hidden.
#pragma once

#ifdef _WIN32
#define ORT_STRATEGY_EXPORT extern "C" __declspec(dllexport)
#else
#define ORT_STRATEGY_EXPORT extern "C" __attribute__((visibility("default")))
#endif
