#include "cpu/rows/tile_functions.h"

#include <type_traits>

#include "cpu/half.h"
#include "cpu/vector_math.h"

namespace ort_strategy {
namespace {

template <class Function>
constexpr TileFunction define(std::string_view name, Function) {
  constexpr int kArity = std::is_invocable_v<Function, Floats>           ? 1
                         : std::is_invocable_v<Function, Floats, Floats> ? 2
                                                                         : 3;
  return {name, kArity, [](const Tile* operands, float* result, TileSize size) {
            map_tiles<kArity>(Function{}, operands, result, size);
          }};
}

constexpr TileFunction kFunctions[] = {
    define("neg", [](Floats x) { return -x; }),
    define("abs", [](Floats x) { return abs(x); }),
    define("exp", [](Floats x) { return exp(x); }),
    define("expm1", [](Floats x) { return expm1(x); }),
    define("log", [](Floats x) { return log(x); }),
    define("log1p", [](Floats x) { return log1p(x); }),
    define("sqrt", [](Floats x) { return sqrt(x); }),
    define("tanh", [](Floats x) { return tanh(x); }),
    define("sigmoid", [](Floats x) { return sigmoid(x); }),
    define("erf", [](Floats x) { return erf(x); }),
    define("sin", [](Floats x) { return sin(x); }),
    define("cos", [](Floats x) { return cos(x); }),
    define("floor", [](Floats x) { return floor(x); }),
    define("round_to_bfloat16", [](Floats x) { return from_bfloat16(to_bfloat16(x)); }),
    define("round_to_float16", [](Floats x) { return from_float16(to_float16(x)); }),

    define("add", [](Floats a, Floats b) { return a + b; }),
    define("sub", [](Floats a, Floats b) { return a - b; }),
    define("mul", [](Floats a, Floats b) { return a * b; }),
    define("div", [](Floats a, Floats b) { return a / b; }),
    define("fma", [](Floats a, Floats b, Floats c) { return fma(a, b, c); }),
    define("pow", [](Floats a, Floats b) { return pow(a, b); }),
    define("maximum", [](Floats a, Floats b) { return maximum(a, b); }),
    define("minimum", [](Floats a, Floats b) { return minimum(a, b); }),

    // CMakeLists.txt keeps the compiler from rounding these only once.
    define("mul_mul", [](Floats a, Floats b, Floats c) { return a * b * c; }),
    define("mul_add", [](Floats a, Floats b, Floats c) { return a * b + c; }),
    define("mul_rsub", [](Floats a, Floats b, Floats c) { return c - a * b; }),
    define("add_add", [](Floats a, Floats b, Floats c) { return a + b + c; }),
    define("add_mul", [](Floats a, Floats b, Floats c) { return (a + b) * c; }),
    define("sub_mul", [](Floats a, Floats b, Floats c) { return (a - b) * c; }),

    define("eq", [](Floats a, Floats b) { return truth(a == b); }),
    define("ne", [](Floats a, Floats b) { return truth(a != b); }),
    define("lt", [](Floats a, Floats b) { return truth(a < b); }),
    define("le", [](Floats a, Floats b) { return truth(a <= b); }),
    define("where", [](Floats condition, Floats a, Floats b) { return condition != 0.0f ? a : b; }),
};

}  // namespace

const TileFunction* find_tile_function(std::string_view name) {
  for (const TileFunction& function : kFunctions)
    if (function.name == name) return &function;
  return nullptr;
}

}  // namespace ort_strategy
