// Sorts and merges.
#pragma once

#include "npu_model/calls/operands.h"

namespace AscendC {

constexpr int32_t MRG_SORT_ELEMENT_LEN = 4;

struct MrgSort4Info {
    uint16_t elementLengths[MRG_SORT_ELEMENT_LEN] = {};
    bool ifExhaustedSuspension = false;
    npu_model::Field<uint16_t> validBit;
    npu_model::Field<uint8_t> repeatTimes = 1;

    constexpr MrgSort4Info() = default;
    MrgSort4Info(const uint16_t lengths[MRG_SORT_ELEMENT_LEN], bool until_exhausted,
                 npu_model::Field<uint16_t> valid, npu_model::Field<uint8_t> repeats)
        : ifExhaustedSuspension(until_exhausted), validBit(valid), repeatTimes(repeats) {
        std::memcpy(elementLengths, lengths, sizeof elementLengths);
    }
};

template <class T>
struct MrgSortSrcList {
    LocalTensor<T> src1, src2, src3, src4;

    MrgSortSrcList() = default;
    MrgSortSrcList(const LocalTensor<T>& first, const LocalTensor<T>& second,
                   const LocalTensor<T>& third, const LocalTensor<T>& fourth)
        : src1(first), src2(second), src3(third), src4(fourth) {}
};

}  // namespace AscendC

namespace npu_model::calls {

// How many records the last merge that stopped early took from each queue.
struct MergeCounts {
    int64_t taken[4] = {};
    bool is_set = false;
};

inline void merge(const Operand& dst, const Operand* queues, const AscendC::MrgSort4Info& given) {
    int valid = given.validBit, count = __builtin_popcount(valid);
    if (valid != 3 && valid != 7 && valid != 15) refuse("MrgSort with a validBit of %d", valid);
    const uint16_t* each = given.elementLengths;
    const int64_t lengths[] = {each[0], each[1], each[2], each[3]};
    Record record("mrg_sort");
    record.tensor("dst", dst).tensors("queues", queues, count).numbers("lengths", lengths, count);
    record.number("repeats", given.repeatTimes);
    MergeCounts& counts = per_core<MergeCounts>() = {{}, given.ifExhaustedSuspension};
    counts.is_set ? record.flag("until_exhausted", true).emit(counts.taken, count) : record.emit();
}

inline const char* proposal_field(int32_t number) {
    constexpr const char* kFields[] = {"x1", "y1", "x2", "y2", "score", "label"};
    if (number < 0 || number > 5) fail("modeNumber must be from 0 to 5; got %d", number);
    return kFields[number];
}

}  // namespace npu_model::calls

namespace AscendC {

template <class T>
uint32_t GetSortLen(const uint32_t count) {
    return npu_model::calls::on(npu_model::Family::k310P) ? 8 * count : 8 * count / sizeof(T);
}

template <class T>
uint32_t GetSortOffset(const uint32_t record) {
    return GetSortLen<T>(record);
}

template <class T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
            const LocalTensor<uint32_t>& indices, const int32_t repeats) {
    npu_model::Record record("sort32");
    record.tensor("dst", dst).tensor("scores", scores).tensor("indices", indices);
    record.number("repeats", repeats).emit();
}

template <class T>
void RpSort16(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t repeats) {
    npu_model::Record record("rp_sort16");
    record.tensor("dst", dst).tensor("proposals", src).number("repeats", repeats).emit();
}

template <class T>
void ProposalConcat(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t repeats,
                    const int32_t field) {
    npu_model::Record record("proposal_concat");
    record.tensor("dst", dst).tensor("a", src).number("repeats", repeats);
    record.text("field", npu_model::calls::proposal_field(field)).emit();
}

template <class T>
void ProposalExtract(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t repeats,
                     const int32_t field) {
    npu_model::Record record("proposal_extract");
    record.tensor("dst", dst).tensor("proposals", src).number("repeats", repeats);
    record.text("field", npu_model::calls::proposal_field(field)).emit();
}

template <class T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& params) {
    const npu_model::Operand queues[] = {src.src1, src.src2, src.src3, src.src4};
    npu_model::calls::merge(dst, queues, params);
}

template <class T>
void MrgSort4(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& params) {
    MrgSort(dst, src, params);
}

inline void GetMrgSortResult(uint16_t& first, uint16_t& second, uint16_t& third, uint16_t& fourth) {
    const auto& counts = npu_model::per_core<npu_model::calls::MergeCounts>();
    if (!counts.is_set) npu_model::refuse("GetMrgSortResult without ifExhaustedSuspension");
    first = counts.taken[0], second = counts.taken[1];
    third = counts.taken[2], fourth = counts.taken[3];
}

template <class T, bool kUntilExhausted = false>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const uint16_t lengths[4],
             uint32_t taken[4], uint16_t valid, const int32_t repeats) {
    MrgSort(dst, src, MrgSort4Info(lengths, kUntilExhausted, valid, repeats));
    for (int n = 0; kUntilExhausted && n < 4; ++n) {
        taken[n] = npu_model::per_core<npu_model::calls::MergeCounts>().taken[n];
    }
}

template <class T>
void Concat(LocalTensor<T>& result, const LocalTensor<T>& src, const LocalTensor<T>& work,
            const int32_t repeats) {
    // The other chips sort the scores as they are.
    bool makes_proposals = npu_model::calls::on(npu_model::Family::k310P);
    if (makes_proposals) {
        npu_model::Record record("concat");
        record.tensor("scores", src).tensor("work", work).number("repeats", repeats).emit();
    }
    result = makes_proposals ? work : src;
}

template <class T, bool kIsFullSort>
void Sort(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
          const LocalTensor<uint32_t>& indices, const LocalTensor<T>& work, const int32_t repeats) {
    npu_model::Record record("sort");
    record.tensor("dst", dst).tensor("scores", scores).tensor("indices", indices);
    record.tensor("work", work).number("repeats", repeats).flag("full", kIsFullSort).emit();
}

template <class T>
void Extract(const LocalTensor<T>& values, const LocalTensor<uint32_t>& indices,
             const LocalTensor<T>& sorted, const int32_t repeats) {
    npu_model::Record record("extract");
    record.tensor("values", values).tensor("indices", indices).tensor("records", sorted);
    record.number("repeats", repeats).emit();
}

}  // namespace AscendC
