// `Formula`: a lane-wise function, written as arithmetic on `Value`s. Each operation is one basic
// call. Values get their places in scratch memory when the formula is run.
#pragma once

#include "work.h"

namespace npu_model::library {

class Formula;

struct Value {
    Formula* formula;
    int step;
    Type type;

    Value as(Type other) const { return {formula, step, other}; }
    Value bits() const { return as(bits_of(type)); }
};

class Formula {
public:
    Value input(const Operand& tensor);
    Value constant(Type type, double value);
    // 0, 1, 2 and so on, as float.
    Value index();
    // The elements of `table` at these places, which are whole floats.
    Value gather(const Operand& table, Value places);
    Value apply(const char* method, Type type, std::vector<Value> sources, Option option = {});

    // Stores `count` lanes of `result`, from `first`, in `dst`.
    void emit(Work& work, const Operand& dst, Value result, int64_t first, int64_t count);
    void run(const char* call, const Operand& dst, Value result, int64_t count,
             const Operand& scratch);

private:
    enum class Kind { kInput, kIndex, kGather, kCall };
    struct Step {
        Kind kind;
        Type type;
        Operand tensor = {};
        const char* method = nullptr;
        std::vector<Value> sources = {};
        Option option = {};
    };

    Value add(Step step);
    bool must_spare(const Operand& dst, int64_t count) const;
    static void emit_step(Work& work, const Step& step, std::vector<Operand> operands,
                          int64_t first, int64_t count);

    std::vector<Step> steps_;
    int64_t lanes_ = 0;
};

inline Value apply(const char* method, Value a, Option option = {}) {
    return a.formula->apply(method, a.type, {a}, option);
}
inline Value apply(const char* method, Value a, Value b) {
    return a.formula->apply(method, a.type, {a, b});
}
inline Value like(Value a, double constant) { return a.formula->constant(a.type, constant); }

inline Value operator+(Value a, Value b) { return apply("add", a, b); }
inline Value operator-(Value a, Value b) { return apply("sub", a, b); }
inline Value operator*(Value a, Value b) { return apply("mul", a, b); }
inline Value operator/(Value a, Value b) { return apply("div", a, b); }
inline Value operator&(Value a, Value b) { return apply("and_", a, b); }
inline Value operator|(Value a, Value b) { return apply("or_", a, b); }
inline Value operator~(Value a) { return apply("not_", a); }
inline Value operator+(Value a, double b) { return apply("adds", a, b); }
inline Value operator-(Value a, double b) { return a + -b; }
inline Value operator*(Value a, double b) { return apply("muls", a, b); }
inline Value operator-(Value a) { return a * -1; }
inline Value operator-(double a, Value b) { return -b + a; }
inline Value operator/(double a, Value b) { return like(b, a) / b; }
inline Value max(Value a, double b) { return apply("maxs", a, b); }
inline Value min(Value a, double b) { return apply("mins", a, b); }
inline Value abs(Value a) { return apply("abs", a); }
inline Value exp(Value a) { return apply("exp", a); }
inline Value ln(Value a) { return apply("ln", a); }
inline Value sqrt(Value a) { return apply("sqrt", a); }
inline Value cast(Value a, Type type, const char* mode = "none") {
    return a.type == type ? a : a.formula->apply("cast", type, {a}, mode);
}

// A mask is an integer with all bits set or none. Compare and Select are not used: they need
// whole repeats, and the end of UB.
inline Value sign_mask(Value a) { return max(min(a.bits(), 0), -1); }
// For floats whose sign bit is clear. NaN is above every limit.
inline Value below(Value size, float limit) {
    return sign_mask(size.bits() - __builtin_bit_cast(int32_t, limit));
}
inline Value choose(Value mask, Value a, Value b) {
    return (((a.bits() - b.bits()) & mask) + b.bits()).as(a.type);
}

}  // namespace npu_model::library
