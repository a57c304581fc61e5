// The type traits and the parts of the standard library that AscendC has under its own names.
#pragma once

#include <tuple>

#include "npu_model/core/scalars.h"

using float16_t = half;
using float32_t = float;
#define __bf16 bfloat16_t
#define __fp16 half

namespace AscendC {

template <class A, class B>
using IsSameType = std::is_same<A, B>;
using TrueType = std::true_type;
using FalseType = std::false_type;
template <bool kCondition, class A, class B>
using Conditional = std::conditional<kCondition, A, B>;

template <class T, class... Choices>
constexpr bool SupportType() {
    return (std::is_same_v<T, Choices> || ...);
}

template <class... Types>
using Tuple = std::tuple<Types...>;

namespace Std {

using std::add_const, std::add_const_t, std::add_cv, std::add_cv_t, std::add_volatile;
using std::add_lvalue_reference, std::add_lvalue_reference_t, std::add_pointer, std::add_pointer_t;
using std::add_rvalue_reference, std::add_rvalue_reference_t, std::add_volatile_t;
using std::bool_constant, std::false_type, std::integral_constant, std::true_type;
using std::conditional, std::conditional_t, std::enable_if, std::enable_if_t;
using std::decay, std::decay_t, std::declval, std::forward, std::move;
using std::get, std::make_tuple, std::tie, std::tuple, std::tuple_element, std::tuple_size;
using std::index_sequence, std::integer_sequence, std::make_index_sequence;
using std::is_array, std::is_array_v, std::is_base_of, std::is_base_of_v, std::is_const;
using std::is_const_v, std::is_convertible, std::is_convertible_v, std::is_integral;
using std::is_integral_v, std::is_pointer, std::is_pointer_v, std::is_reference;
using std::is_reference_v, std::is_same, std::is_same_v, std::is_void, std::is_void_v;
using std::make_integer_sequence, std::tuple_size_v;
using std::remove_const, std::remove_const_t, std::remove_cv, std::remove_cv_t;
using std::remove_pointer, std::remove_pointer_t, std::remove_reference, std::remove_reference_t;
using std::remove_volatile, std::remove_volatile_t;

template <class T>
constexpr bool is_floating_point_v =
    SupportType<std::remove_cv_t<T>, float, double, long double, half, bfloat16_t>();
template <class T>
using is_floating_point = bool_constant<is_floating_point_v<T>>;

template <class T, class... Choices>
constexpr bool is_one_of_v = SupportType<T, Choices...>();
template <class T, class... Choices>
using is_one_of = bool_constant<is_one_of_v<T, Choices...>>;

template <size_t kValue>
using Int = integral_constant<size_t, kValue>;

template <class A, class B>
constexpr auto min(const A& a, const B& b) {
    return a < b ? a : b;
}
template <class A, class B>
constexpr auto max(const A& a, const B& b) {
    return a > b ? a : b;
}
template <class T>
constexpr T abs(T value) {
    return value < T(0) ? T(-value) : value;
}
template <class T>
T sqrt(T value) {
    return static_cast<T>(std::sqrt(static_cast<double>(value)));
}

}  // namespace Std
}  // namespace AscendC
