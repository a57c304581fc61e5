// The lane-wise library calls. The formulas are the manual's where it gives one, and otherwise
// ordinary argument reductions with Taylor series.
#include <string_view>

#include "formula.h"

namespace npu_model::library {
namespace {

constexpr double kPi = 3.14159265358979323846, kLn2 = 0.69314718055994530942;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The coefficients start at the constant term.
Value polynomial(Value x, const std::vector<double>& coefficients) {
    int last = coefficients.size() - 1;
    Value sum = x * coefficients[last] + coefficients[last - 1];
    for (int i = last - 2; i >= 0; --i) sum = sum * x + coefficients[i];
    return sum;
}

// The sum of coefficient(k) * x^(2k + 1).
Value odd_series(Value x, int terms, double (*coefficient)(int k)) {
    std::vector<double> coefficients;
    for (int k = 0; k < terms; ++k) coefficients.push_back(coefficient(k));
    return polynomial(x * x, coefficients) * x;
}

double factorial(int n) { return std::tgamma(n + 1); }
double alternating(int k) { return k % 2 ? -1 : 1; }

// Flips the sign of `y` where `x` has its sign bit set.
Value times_sign(Value y, Value x) { return (y.bits() + (x.bits() - abs(x).bits())).as(y.type); }

Value whole(Value x, const char* mode) {
    if (!on_310p()) return apply("cast", x, mode);
    Value rounded = times_sign(abs(cast(cast(x, Type::kInt32, mode), kFloat)), x);
    return choose(below(abs(x), 0x1p23f), rounded, x);
}

// 1 for an even whole number, and -1 for an odd one.
Value parity(Value k) { return abs(k - whole(k * 0.5, "rint") * 2) * -2 + 1; }

// sin(x - k pi). The first parts of pi have 8 bits, so that their products with k are exact.
Value reduced_sine(Value x, Value k) {
    double rest = kPi;
    for (int part = 0; part < 4; ++part) {
        double unit = std::exp2(std::ilogb(rest) - 7);
        double piece = part < 3 ? std::floor(rest / unit) * unit : rest;
        x = x - k * piece;
        rest -= piece;
    }
    return odd_series(x, 7, [](int n) { return alternating(n) / factorial(2 * n + 1); });
}

Value sin(Value x) {
    Value k = whole(x * (1 / kPi), "rint");
    return reduced_sine(x, k) * parity(k);
}

Value cos(Value x) {
    Value k = whole(x * (1 / kPi), "ceil");
    return reduced_sine(x, k - 0.5) * parity(k);
}

Value atan(Value x) {
    Value size = abs(x), t = apply("min", size, 1 / size);
    Value halved = t / (sqrt(t * t + 1) + 1);
    Value angle = odd_series(halved, 9, [](int k) { return 2 * alternating(k) / (2 * k + 1); });
    return times_sign(choose(below(size, 1), angle, kPi / 2 - angle), x);
}

// For finite u above -1.
Value log1p(Value u) {
    Value sum = u + 1;
    return ln(sum) + (u - (sum - 1)) / sum;
}

// Far from 0, asinh and acosh are ln(2 x), and the square in their formulas would overflow.
Value or_logarithm(Value near, Value x) { return choose(below(abs(x), 1e9f), near, ln(x) + kLn2); }

Value sinh(Value x) {
    Value small = odd_series(x, 5, [](int k) { return 1 / factorial(2 * k + 1); });
    Value grown = exp(abs(x) - kLn2);
    return choose(below(abs(x), 1), small, times_sign(grown - 0.25 / grown, x));
}

Value atanh(Value x) {
    Value small = odd_series(x, 6, [](int k) { return 1.0 / (2 * k + 1); });
    return choose(below(abs(x), 0.25f), small, ln((x + 1) / (1 - x)) * 0.5);
}

// For z >= 0. The fit is that of Numerical Recipes, whose relative error is 1.2e-7.
Value upper_tail(Value z) {
    Value t = 1 / (z * 0.5 + 1);
    Value fit = polynomial(t, {-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806,
                               0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277});
    return exp(fit - z * z) * t;
}

Value erf(Value x) {
    Value large = times_sign(1 - upper_tail(abs(x)), x);
    Value small = odd_series(x, 6, [](int k) {
        return 2 / std::sqrt(kPi) * alternating(k) / factorial(k) / (2 * k + 1);
    });
    return choose(below(abs(x), 0.5f), small, large);
}

// x * sigmoid(z), given -z.
Value gated(Value x, Value minus_z) { return x / (exp(minus_z) + 1); }

Value gelu(Value x) { return gated(x, (x * x * 0.044715 + 1) * x * -1.5957691216057308); }

Value faster_gelu_v2(Value x) {
    Value clipped = min(abs(x) * 0.7071, 1.769) - 1.769;
    return (times_sign(clipped * clipped * -0.1444 + 0.5, x) + 0.5) * x;
}

Value is_zero(Value x) { return sign_mask(abs(x).bits() - 1); }

Value float_power(Value x, Value y) {
    Value size = exp(ln(abs(x)) * y);
    Value one = is_zero(y) | is_zero(x - 1);
    one = one | (is_zero(x + 1) & is_zero(1 / y));
    // Every float past 2^24 is even.
    Value bounded = max(min(y, 0x1p24), -0x1p24), rounded = whole(bounded, "rint");
    Value is_whole = is_zero(bounded - rounded);
    Value flips = sign_mask(x) & is_whole & sign_mask(parity(rounded));
    size = choose(flips, -size, size);
    Value undefined = sign_mask(x) & ~is_whole & ~is_zero(x) & below(abs(x), kInfinity);
    return choose(one, like(size, 1), (size.bits() | undefined).as(kFloat));
}

// By squaring. A negative exponent gives 0, unless the base is 1 or -1.
Value integer_power(Value x, Value y) {
    Value product = like(x, 1), square = x;
    for (int bit = 0; bit < 31; ++bit) {
        product = product * (min(y & like(y, 1 << bit), 1) * (square - 1) + 1);
        square = square * square;
    }
    Value small = max(min(x, 2), -2);
    return product & (~sign_mask(y) | sign_mask(small * small - 2));
}

Value power_by_squaring(Value x, int64_t exponent) {
    if (exponent < 2) return exponent ? x : like(x, 1);
    Value rest = power_by_squaring(x * x, exponent / 2);
    return exponent % 2 ? rest * x : rest;
}

Value taylor_exp(Value x, int level) {
    if (!level) return exp(x);
    // Past these bounds the result is 0 or infinite, and the fraction must stay finite.
    Value bounded = max(min(x, 200), -200), floor = whole(bounded, "floor");
    std::vector<double> coefficients;
    for (int k = 0; k <= level; ++k) coefficients.push_back(1 / factorial(k));
    return polynomial(bounded - floor, coefficients) * exp(floor);
}

struct Arguments {
    Value x, y;
    double s;  // the scalar, if there is one
};

struct Function {
    std::string_view name;
    bool widens;  // whether half is computed in float
    Value (*formula)(Arguments a);
};

#define FORMULA(...) [](Arguments a) { return __VA_ARGS__; }
constexpr Function kFunctions[] = {
    {"Acos", true, FORMULA(atan(sqrt((1 - a.x) / (a.x + 1))) * 2)},
    {"Acosh", true, FORMULA(or_logarithm(log1p(sqrt(a.x - 1) * sqrt(a.x + 1) + (a.x - 1)), a.x))},
    {"Asin", true, FORMULA(atan(a.x / sqrt((1 - a.x) * (a.x + 1))))},
    {"Asinh", true,
     [](Arguments a) {
         Value size = abs(a.x), square = size * size;
         Value near = log1p(square / (sqrt(square + 1) + 1) + size);
         return times_sign(or_logarithm(near, size), a.x);
     }},
    {"Atan", true, FORMULA(atan(a.x))},
    {"Atanh", true, FORMULA(atanh(a.x))},
    {"Axpy", true, FORMULA(a.x* a.s + a.y)},
    {"Ceil", true, FORMULA(whole(a.x, "ceil"))},
    {"ClampMax", false, FORMULA(min(a.x, a.s))},
    {"ClampMin", false, FORMULA(max(a.x, a.s))},
    {"Cos", true, FORMULA(cos(a.x))},
    {"Cosh", true,
     [](Arguments a) {
         Value grown = exp(abs(a.x) - kLn2);
         return grown + 0.25 / grown;
     }},
    {"Erf", true, FORMULA(erf(a.x))},
    {"Erfc", true,
     [](Arguments a) {
         Value tail = upper_tail(abs(a.x));
         return choose(sign_mask(a.x), 2 - tail, tail);
     }},
    {"Exp", true, FORMULA(taylor_exp(a.x, a.s))},
    {"FasterGelu", false, FORMULA(gated(a.x, a.x * -1.702))},
    {"FasterGeluV2", false, FORMULA(faster_gelu_v2(a.x))},
    {"Floor", true, FORMULA(whole(a.x, "floor"))},
    {"Fmod", true,
     [](Arguments a) {
         Value quotient = whole(a.x / a.y, "trunc");
         return choose(is_zero(quotient), a.x, a.x - quotient * a.y);
     }},
    {"Frac", true, FORMULA(a.x - whole(a.x, "trunc"))},
    {"GeGLU", true, FORMULA(gelu(a.y) * a.x)},
    {"Gelu", false, FORMULA(gelu(a.x))},
    {"Log", false, FORMULA(ln(a.x))},
    {"Log10", false, FORMULA(ln(a.x) * (1 / std::log(10.0)))},
    {"Log2", true, FORMULA(ln(a.x) * (1 / kLn2))},
    {"Power", true, FORMULA(a.x.type == kFloat ? float_power(a.x, a.y) : integer_power(a.x, a.y))},
    {"ReGlu", true, FORMULA(max(a.y, 0) * a.x)},
    {"Round", true, FORMULA(whole(a.x, "rint"))},
    {"Sigmoid", false, FORMULA(1 / (exp(-a.x) + 1))},
    {"Sign", false,
     [](Arguments a) {
         // As in the manual's example, NaN gives 0.
         int infinity = a.x.type == kHalf ? 0x7c00 : 0x7f800000;
         Value size = abs(a.x).bits(),
               has_sign = sign_mask(-size) & sign_mask(size - (infinity + 1));
         return (times_sign(like(a.x, 1), a.x).bits() & has_sign).as(a.x.type);
     }},
    {"Silu", false, FORMULA(gated(a.x, -a.x))},
    {"Sin", true, FORMULA(sin(a.x))},
    {"Sinh", true, FORMULA(sinh(a.x))},
    {"SwiGLU", true, FORMULA(gated(a.y, a.y * -a.s) * a.x)},
    {"Swish", false, FORMULA(gated(a.x, a.x * -a.s))},
    {"Tan", true, FORMULA(sin(a.x) / cos(a.x))},
    {"Tanh", true,
     [](Arguments a) {
         Value grown = exp(max(min(a.x, 8.8), -8.8) * 2);
         return (grown - 1) / (grown + 1);
     }},
    {"Trunc", true, FORMULA(whole(a.x, "trunc"))},
    {"Xor", false, FORMULA((a.x | a.y) & ~(a.x & a.y))},
};
#undef FORMULA

const Function& function_named(std::string_view name) {
    for (const Function& function : kFunctions) {
        if (function.name == name) return function;
    }
    refuse("%s", name.data());
}

void check_type(const char* call, Type type) {
    std::string_view name = call;
    if (name == "Xor") return require_type(call, type, {Type::kInt16, Type::kUint16});
    if (name == "Power" && type == Type::kInt32) return;
    if (name == "ReGlu" && type == Type::kBfloat16) return;
    require_type(call, type, {kHalf, kFloat});
}

Value result_of(Formula& formula, const Lanewise& call) {
    const Function& function = function_named(call.name);
    Type type = call.dst.type;
    bool is_short_float = type == kHalf || type == Type::kBfloat16;
    Type working = is_short_float && (function.widens || call.high_precision) ? kFloat : type;
    auto value = [&](const Operand& tensor) {
        return given(tensor) ? cast(formula.input(tensor), working)
                             : formula.constant(working, call.scalar);
    };
    Value x = value(call.x);
    if (type == Type::kInt32 && !given(call.y) && call.scalar >= 0) {
        return power_by_squaring(x, call.scalar);
    }
    Value result = function.formula({x, value(call.y), call.scalar});
    return cast(result, type, type == Type::kBfloat16 ? "rint" : "none");
}

}  // namespace

void lanewise(const Lanewise& call, int64_t count, const Operand& scratch) {
    check_type(call.name, call.dst.type);
    Formula formula;
    formula.run(call.name, call.dst, result_of(formula, call), count, scratch);
}

}  // namespace npu_model::library
