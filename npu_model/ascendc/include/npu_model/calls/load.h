// The loads and fills of the cube's memories.
#pragma once

#include "npu_model/calls/copy_pad.h"

namespace AscendC {

constexpr int32_t PAD_SIZE = 4;

enum class FmatrixMode : uint8_t { FMATRIX_LEFT, FMATRIX_RIGHT };

struct IsResetLoad3dConfig {
    bool isSetFMatrix = true, isSetPadding = true;
};
constexpr IsResetLoad3dConfig IS_RESER_LOAD3D_DEFAULT_CONFIG = {true, true};

struct LoadData2DParams {
    using Number = npu_model::Field<uint16_t>;

    Number startIndex;
    npu_model::Field<uint8_t> repeatTimes;
    Number srcStride;
    uint8_t sid = 0;
    Number dstGap;
    bool ifTranspose = false;
    uint8_t addrMode = 0;

    constexpr LoadData2DParams() = default;
    constexpr LoadData2DParams(Number start, npu_model::Field<uint8_t> repeats, Number src_stride,
                               uint8_t stream, Number dst_gap, bool transposes, uint8_t mode)
        : startIndex(start),
          repeatTimes(repeats),
          srcStride(src_stride),
          sid(stream),
          dstGap(dst_gap),
          ifTranspose(transposes),
          addrMode(mode) {}
};
using LoadData2dParams = LoadData2DParams;

struct LoadData2DParamsV2 {
    using Number = npu_model::Field<uint16_t>;

    uint32_t mStartPosition = 0, kStartPosition = 0;
    Number mStep, kStep;
    int32_t srcStride = 0;
    Number dstStride;
    bool ifTranspose = false;
    uint8_t sid = 0;

    constexpr LoadData2DParamsV2() = default;
    constexpr LoadData2DParamsV2(uint32_t m_start, uint32_t k_start, Number m_step, Number k_step,
                                 int32_t src_stride, Number dst_stride, bool transposes,
                                 uint8_t stream)
        : mStartPosition(m_start),
          kStartPosition(k_start),
          mStep(m_step),
          kStep(k_step),
          srcStride(src_stride),
          dstStride(dst_stride),
          ifTranspose(transposes),
          sid(stream) {}
};

struct LoadData2dTransposeParams {
    using Number = npu_model::Field<uint16_t>;

    Number startIndex;
    npu_model::Field<uint8_t> repeatTimes;
    Number srcStride, dstGap, dstFracGap;
    uint8_t addrMode = 0;

    constexpr LoadData2dTransposeParams() = default;
    constexpr LoadData2dTransposeParams(Number start, npu_model::Field<uint8_t> repeats,
                                        Number src_stride, Number dst_gap, Number dst_fractal_gap,
                                        uint8_t mode = 0)
        : startIndex(start),
          repeatTimes(repeats),
          srcStride(src_stride),
          dstGap(dst_gap),
          dstFracGap(dst_fractal_gap),
          addrMode(mode) {}
};

struct LoadData2dTransposeParamsV2 : LoadData2dTransposeParams {
    Number srcFracGap;

    constexpr LoadData2dTransposeParamsV2() = default;
    constexpr LoadData2dTransposeParamsV2(Number start, npu_model::Field<uint8_t> repeats,
                                          Number src_stride, Number dst_gap, Number dst_fractal_gap,
                                          Number src_fractal_gap, uint8_t mode)
        : LoadData2dTransposeParams(start, repeats, src_stride, dst_gap, dst_fractal_gap, mode),
          srcFracGap(src_fractal_gap) {}
};

template <class T>
struct InitConstValueParams {
    using Number = npu_model::Field<uint16_t>;

    Number repeatTimes, blockNum, dstGap;
    T initValue = T();

    constexpr InitConstValueParams() = default;
    constexpr InitConstValueParams(Number repeats, T value)
        : repeatTimes(repeats), initValue(value) {}
    constexpr InitConstValueParams(Number repeats, Number blocks, Number dst_gap, T value)
        : repeatTimes(repeats), blockNum(blocks), dstGap(dst_gap), initValue(value) {}
};

struct LoadDataRepeatParam {
    uint16_t repeatStride = 0;
    uint8_t repeatTime = 1, repeatMode = 0;
    uint16_t dstStride = 0;
};
using LoadDataRepeatParamWithStride = LoadDataRepeatParam;

template <class T>
struct LoadData3DParamsV1 {
    uint8_t padList[PAD_SIZE] = {};
    uint16_t l1H = 0, l1W = 0, c1Index = 0;
    uint8_t fetchFilterW = 0, fetchFilterH = 0;
    int16_t leftTopW = 0, leftTopH = 0;
    uint8_t strideW = 0, strideH = 0, filterW = 0, filterH = 0;
    uint8_t dilationFilterW = 0, dilationFilterH = 0, jumpStride = 0, repeatMode = 0;
    uint8_t repeatTime = 0, cSize = 0;
    T padValue = T();
};

struct LoadData3DParamsV2Pro {
    npu_model::Field<uint16_t> channelSize;
    bool enTranspose = false, enSmallK = false, filterSizeW = false, filterSizeH = false;
    bool fMatrixCtrl = false;
    uint64_t extConfig = 0, filterConfig = 0x10101010101;

    constexpr LoadData3DParamsV2Pro() = default;
    constexpr LoadData3DParamsV2Pro(npu_model::Field<uint16_t> channels, bool transposes,
                                    bool small_k, bool wider, bool taller, bool right_matrix,
                                    uint64_t extents, uint64_t filter)
        : channelSize(channels),
          enTranspose(transposes),
          enSmallK(small_k),
          filterSizeW(wider),
          filterSizeH(taller),
          fMatrixCtrl(right_matrix),
          extConfig(extents),
          filterConfig(filter) {}
};

template <class T>
struct LoadData3DParamsV2 {
    using Number = npu_model::Field<uint16_t>;
    using Byte = npu_model::Field<uint8_t>;

    uint8_t padList[PAD_SIZE] = {};
    Number l1H, l1W, channelSize, kExtension, mExtension, kStartPt, mStartPt;
    Byte strideW = 1, strideH = 1, filterW = 1, filterH = 1;
    Byte dilationFilterW = 1, dilationFilterH = 1;
    bool enTranspose = false, enSmallK = false;
    T padValue = T();
    bool filterSizeW = false, filterSizeH = false, fMatrixCtrl = false;

    constexpr LoadData3DParamsV2() = default;
    constexpr LoadData3DParamsV2(const uint8_t pads[PAD_SIZE], Number height, Number width,
                                 Number channels, Number k, Number m, Number k_start,
                                 Number m_start, Byte stride_w, Byte stride_h, Byte filter_w,
                                 Byte filter_h, Byte dilation_w, Byte dilation_h, bool transposes,
                                 bool small_k, T value, bool wider = false, bool taller = false,
                                 bool right_matrix = false)
        : padList{pads[0], pads[1], pads[2], pads[3]},
          l1H(height),
          l1W(width),
          channelSize(channels),
          kExtension(k),
          mExtension(m),
          kStartPt(k_start),
          mStartPt(m_start),
          strideW(stride_w),
          strideH(stride_h),
          filterW(filter_w),
          filterH(filter_h),
          dilationFilterW(dilation_w),
          dilationFilterH(dilation_h),
          enTranspose(transposes),
          enSmallK(small_k),
          padValue(value),
          filterSizeW(wider),
          filterSizeH(taller),
          fMatrixCtrl(right_matrix) {}
};

}  // namespace AscendC

namespace npu_model::calls {

// The cube takes int4 as the bytes that hold it.
template <class Tensor>
Operand cube_operand(const Tensor& tensor) {
    bool is_int4 = std::is_same_v<typename Tensor::PrimType, int4b_t>;
    return is_int4 ? Operand(tensor).as(ElementType::kInt8) : Operand(tensor);
}

inline void load_fractals(const Operand& dst, const Operand& src,
                          const AscendC::LoadData2DParams& given) {
    int64_t repeats = given.repeatTimes;
    if (given.addrMode && repeats > 1) refuse("LoadData with a decreasing addrMode");
    Record("load_data")
        .tensor("dst", dst)
        .tensor("src", src.plus_bytes(given.startIndex * kFractalBytes))
        .number("repeats", repeats)
        .number("src_stride", stride_if(repeats > 1, given.srcStride))
        .number("dst_gap", stride_if(repeats > 1, given.dstGap))
        .flag("transpose", given.ifTranspose)
        .emit();
}

// The 950's load of a grid of fractals, as one load for each strip of the result.
inline void load_grid(const Operand& dst, const Operand& src,
                      const AscendC::LoadData2DParamsV2& given) {
    if (!on(Family::k950)) refuse("LoadData2DParamsV2 on this chip");
    if (given.srcStride < 0) refuse("LoadData with a negative srcStride");
    approximate("LoadData with LoadData2DParamsV2");
    bool turns = given.ifTranspose;
    int64_t first = int64_t{given.kStartPosition} * given.srcStride + given.mStartPosition;
    for (int64_t n = 0, strips = turns ? given.mStep : given.kStep; n < strips; ++n) {
        load_fractals(dst.plus_bytes(n * given.dstStride * kFractalBytes),
                      src.plus_bytes((first + n * (turns ? 1 : given.srcStride)) * kFractalBytes),
                      {0, turns ? given.kStep + 0 : given.mStep + 0, turns ? given.srcStride : 1, 0,
                       0, turns, 0});
    }
}

inline void load_squares(const Operand& dst, const Operand& src, bool is_int4,
                         const AscendC::LoadData2dTransposeParams& given, int64_t src_fractal_gap) {
    int64_t repeats = given.repeatTimes;
    if (given.addrMode && repeats > 1) refuse("LoadDataWithTranspose with a decreasing addrMode");
    Record("load_data_with_transpose")
        .tensor("dst", dst)
        .tensor("src", src)
        .number("repeats", repeats)
        .number("start_index", given.startIndex)
        .number("src_stride", stride_if(repeats > 1, given.srcStride))
        .number("dst_gap", stride_if(repeats > 1, given.dstGap))
        .number("dst_frac_gap", stride_if(element_bytes(dst) != 2, given.dstFracGap))
        .number("src_frac_gap", src_fractal_gap)
        .flag("int4", is_int4)
        .emit();
}

inline void fill_cube(const Operand& dst, const void* value, int64_t repeats, int64_t blocks,
                      int64_t dst_gap) {
    Record record("fill");
    record.tensor("dst", dst).scalar("value", dst.type, value, element_bytes(dst));
    if (!on(Family::k310P)) record.number("blocks", blocks).number("dst_gap", dst_gap);
    record.number("repeats", repeats).emit();
}

// The registers that describe the image of a load with LoadData3DParamsV2.
struct ImageSettings {
    struct {
        int64_t size[2], padding[4];
        bool is_set;
    } images[2] = {};
    PadValue pad_value;
    uint32_t boundary = 0;
    uint8_t repeats = 1;
};

inline void set_image(int side, uint16_t height, uint16_t width, const uint8_t* pads) {
    per_core<ImageSettings>().images[side] = {
        {height, width}, {pads[0], pads[1], pads[2], pads[3]}, true};
}

// `packing` is how many channels share an element: 2 for int4.
inline void load_windows(const Operand& dst, const Operand& src, int packing,
                         const AscendC::LoadData3DParamsV2Pro& given) {
    const ImageSettings& settings = per_core<ImageSettings>();
    const auto& image = settings.images[given.fMatrixCtrl];
    auto extent = [&](int n) -> int64_t { return given.extConfig >> 16 * n & 0xffff; };
    auto filter = [&](int n) -> int64_t { return given.filterConfig >> 8 * n & 0xff; };
    if (!image.is_set) fail("this LoadData needs SetFmatrix first");
    if (given.enSmallK) refuse("LoadData with enSmallK");
    if (settings.boundary) refuse("LoadData after SetLoadDataBoundary");
    if (settings.repeats != 1) refuse("LoadData after SetLoadDataRepeat with a repeatTime");
    bool transposes = given.enTranspose || dst.memory() == Hardware::L0B;
    if (packing > 1 && (transposes || (given.channelSize | extent(2)) % 2)) {
        refuse("LoadData of int4b_t that transposes, or that splits a byte,");
    }
    Record record("load_data_3d");
    record.tensor("dst", dst).tensor("src", src).numbers("image", image.size, 2);
    record.number("channels", given.channelSize / packing).numbers("padding", image.padding, 4);
    record.number("k", (extent(0) + packing - 1) / packing).number("m", extent(1));
    record.number("k_start", extent(2) / packing).number("m_start", extent(3));
    record.numbers("strides", {filter(1), filter(0)}).numbers("dilations", {filter(5), filter(4)});
    record.numbers("window",
                   {filter(3) + 256 * given.filterSizeH, filter(2) + 256 * given.filterSizeW});
    if (image.padding[0] || image.padding[1] || image.padding[2] || image.padding[3]) {
        if (packing > 1 && settings.pad_value.bits)
            refuse("LoadData that pads int4b_t with a value");
        if (!settings.pad_value.is_set) fail("this LoadData needs SetLoadDataPaddingValue first");
        record.scalar("value", dst.type, &settings.pad_value.bits, element_bytes(dst));
    }
    record.flag("transpose", transposes).emit();
}

constexpr uint64_t packed(int bits, std::initializer_list<uint64_t> lowest_first) {
    uint64_t word = 0, place = 0;
    for (uint64_t each : lowest_first) word |= each << bits * place++;
    return word;
}

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_LOAD(From)                                                                       \
    template <class T>                                                                             \
    void LoadData(const LocalTensor<T>& dst, const From<T>& src, const LoadData2DParams& params) { \
        using npu_model::calls::cube_operand;                                                      \
        npu_model::calls::load_fractals(cube_operand(dst), cube_operand(src), params);             \
    }                                                                                              \
    template <class T>                                                                             \
    void LoadData(const LocalTensor<T>& dst, const From<T>& src,                                   \
                  const LoadData2DParamsV2& params) {                                              \
        npu_model::calls::load_grid(dst, src, params);                                             \
    }
NPU_MODEL_LOAD(LocalTensor)
NPU_MODEL_LOAD(GlobalTensor)
#undef NPU_MODEL_LOAD

template <class T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params) {
    using npu_model::calls::cube_operand;
    npu_model::calls::load_squares(cube_operand(dst), cube_operand(src), std::is_same_v<T, int4b_t>,
                                   params, 0);
}

template <class T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParamsV2& params) {
    npu_model::calls::load_squares(dst, src, false, params, params.srcFracGap);
}

inline void SetFmatrix(npu_model::Field<uint16_t> height, npu_model::Field<uint16_t> width,
                       const uint8_t pads[PAD_SIZE], const FmatrixMode& mode) {
    npu_model::calls::set_image(mode == FmatrixMode::FMATRIX_RIGHT, height, width, pads);
}

template <class T>
void SetLoadDataPaddingValue(const T value) {
    npu_model::per_core<npu_model::calls::ImageSettings>().pad_value =
        npu_model::calls::PadValue::of(value);
}

inline void SetLoadDataBoundary(uint32_t boundary) {
    npu_model::per_core<npu_model::calls::ImageSettings>().boundary = boundary;
}

inline void SetLoadDataRepeat(const LoadDataRepeatParam& params) {
    npu_model::per_core<npu_model::calls::ImageSettings>().repeats = params.repeatTime;
}

inline void SetLoadDataRepeatWithStride(const LoadDataRepeatParamWithStride&) {
    npu_model::refuse("SetLoadDataRepeatWithStride");
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData3DParamsV2Pro& params) {
    using npu_model::calls::cube_operand;
    npu_model::calls::load_windows(cube_operand(dst), cube_operand(src),
                                   std::is_same_v<T, int4b_t> ? 2 : 1, params);
}

template <class T, const IsResetLoad3dConfig& kConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG, class U = T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData3DParamsV2<U>& p) {
    using npu_model::calls::packed;
    if (kConfig.isSetFMatrix) npu_model::calls::set_image(0, p.l1H, p.l1W, p.padList);
    if (kConfig.isSetPadding) SetLoadDataPaddingValue(p.padValue);
    uint64_t extents = packed(16, {p.kExtension, p.mExtension, p.kStartPt, p.mStartPt});
    // A window of 256 or more is given as its low byte and a flag.
    uint64_t filter =
        packed(8, {p.strideW, p.strideH, p.filterSizeW ? p.filterW.unchecked() : uint8_t{p.filterW},
                   p.filterSizeH ? p.filterH.unchecked() : uint8_t{p.filterH}, p.dilationFilterW,
                   p.dilationFilterH});
    LoadData(dst, src,
             LoadData3DParamsV2Pro(p.channelSize, p.enTranspose, p.enSmallK, p.filterSizeW,
                                   p.filterSizeH, p.fMatrixCtrl, extents, filter));
}

template <class T, const IsResetLoad3dConfig& kConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG, class U>
void LoadData(const LocalTensor<T>&, const LocalTensor<T>&, const LoadData3DParamsV1<U>&) {
    npu_model::refuse("LoadData with LoadData3DParamsV1");
}

template <class T, const IsResetLoad3dConfig& kConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG, class U = T>
void LoadDataWithStride(const LocalTensor<T>&, const LocalTensor<T>&,
                        const LoadData3DParamsV2<U>&) {
    npu_model::refuse("LoadDataWithStride");
}

template <class T = int8_t, class U = uint8_t>
void LoadDataWithSparse(const LocalTensor<T>&, const LocalTensor<T>&, const LocalTensor<U>&,
                        const LoadData2DParams&) {
    npu_model::refuse("LoadDataWithSparse");
}

template <class T, class U = T>
void Fill(const LocalTensor<T>& dst, const InitConstValueParams<U>& params) {
    T value = params.initValue;
    int64_t repeats = params.repeatTimes;
    npu_model::calls::fill_cube(dst, &value, repeats, params.blockNum,
                                npu_model::calls::stride_if(repeats > 1, params.dstGap));
}

template <class T, class U = T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<U>& params) {
    Fill(dst, params);
}

}  // namespace AscendC
