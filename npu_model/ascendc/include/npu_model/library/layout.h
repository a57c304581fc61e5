// Layouts, which give the place of an element from its coordinates. TransData takes them too.
#pragma once

#include <cstdint>
#include <tuple>

namespace npu_model {

// Sizes and strides may be nested. One coordinate for several axes counts the first axis fastest.
struct Axes {
    template <class Size>
    static constexpr int64_t count(const Size& size) {
        return size;
    }
    template <class... Sizes>
    static constexpr int64_t count(const std::tuple<Sizes...>& sizes) {
        return std::apply([](const auto&... each) { return (count(each) * ... * 1); }, sizes);
    }

    template <size_t kAxis = 0, class At, class Size, class Step>
    static constexpr int64_t index(const At& at, const Size& size, const Step& step) {
        if constexpr (std::is_convertible_v<Step, int64_t>) {
            return int64_t(at) * step;
        } else if constexpr (kAxis == std::tuple_size_v<Step>) {
            return 0;
        } else if constexpr (std::is_convertible_v<At, int64_t>) {
            int64_t own = count(std::get<kAxis>(size));
            bool is_last = kAxis + 1 == std::tuple_size_v<Step>;
            return index(is_last ? at : at % own, std::get<kAxis>(size), std::get<kAxis>(step)) +
                   index<kAxis + 1>(at / own, size, step);
        } else {
            static_assert(std::tuple_size_v<At> == std::tuple_size_v<Step>,
                          "a coordinate needs as many axes as its layout");
            return index(std::get<kAxis>(at), std::get<kAxis>(size), std::get<kAxis>(step)) +
                   index<kAxis + 1>(at, size, step);
        }
    }
};

}  // namespace npu_model

namespace AscendC {

template <class... Sizes>
using Shape = std::tuple<Sizes...>;
template <class... Steps>
using Stride = std::tuple<Steps...>;
template <class... Places>
using Coord = std::tuple<Places...>;

template <class... Sizes>
constexpr Shape<Sizes...> MakeShape(const Sizes&... sizes) {
    return {sizes...};
}
template <class... Steps>
constexpr Stride<Steps...> MakeStride(const Steps&... steps) {
    return {steps...};
}
template <class... Places>
constexpr Coord<Places...> MakeCoord(const Places&... places) {
    return {places...};
}

template <class At, class ShapeType, class StrideType>
constexpr int64_t Crd2Idx(const At& at, const ShapeType& shape, const StrideType& stride) {
    return npu_model::Axes::index(at, shape, stride);
}

template <class ShapeType, class StrideType>
class Layout {
public:
    constexpr Layout(const ShapeType& shape = {}, const StrideType& stride = {})
        : shape_(shape), stride_(stride) {}

    constexpr const ShapeType& GetShape() const { return shape_; }
    constexpr const StrideType& GetStride() const { return stride_; }
    template <class At>
    constexpr int64_t operator()(const At& at) const {
        return Crd2Idx(at, shape_, stride_);
    }

private:
    ShapeType shape_;
    StrideType stride_;
};

template <class ShapeType, class StrideType>
constexpr Layout<ShapeType, StrideType> MakeLayout(const ShapeType& shape,
                                                   const StrideType& stride) {
    return {shape, stride};
}

template <class At, class ShapeType, class StrideType>
constexpr int64_t Crd2Idx(const At& at, const Layout<ShapeType, StrideType>& layout) {
    return layout(at);
}

}  // namespace AscendC
