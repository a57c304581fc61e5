#include "formula.h"

namespace npu_model::library {

Value Formula::add(Step step) {
    steps_.push_back(step);
    return {this, static_cast<int>(steps_.size()) - 1, step.type};
}

Value Formula::input(const Operand& tensor) { return add({Kind::kInput, tensor.type, tensor}); }

Value Formula::constant(Type type, double value) { return apply("duplicate", type, {}, value); }

Value Formula::index() { return add({Kind::kIndex, kFloat}); }

Value Formula::gather(const Operand& table, Value places) {
    Value offsets = cast(places * size_of(table.type), Type::kInt32, "rint");
    return add({Kind::kGather, table.type, table, nullptr, {offsets.as(Type::kUint32)}});
}

Value Formula::apply(const char* method, Type type, std::vector<Value> sources, Option option) {
    return add({Kind::kCall, type, {}, method, sources, option});
}

bool Formula::must_spare(const Operand& dst, int64_t count) const {
    int64_t start = dst.local.address, end = start + count * size_of(dst.type);
    return std::any_of(steps_.begin(), steps_.end(), [&](const Step& step) {
        int64_t from = step.tensor.local.address;
        if (step.kind == Kind::kGather) return true;  // Its offsets may not lie in its destination.
        return step.kind == Kind::kInput && from < end && start < from + count * size_of(step.type);
    });
}

void Formula::emit_step(Work& work, const Step& step, std::vector<Operand> operands, int64_t first,
                        int64_t count) {
    if (step.kind == Kind::kIndex) {
        work.count_up(operands[0], first, count);
    } else if (step.kind == Kind::kGather) {
        work.emit([&] {
            Record record("gather");
            record.tensor("dst", operands[0]).tensor("a", step.tensor);
            record.tensor("offsets", operands[1]).number("base_bytes", 0);
            return record.number("count", count);
        });
    } else {
        // and_, or_ and not_ take 16-bit integers only.
        if (std::strchr(step.method, '_')) {
            count *= size_of(step.type) / 2;
            for (Operand& operand : operands) operand.type = Type::kInt16;
        }
        work.call(step.method, operands, count, step.option);
    }
}

void Formula::emit(Work& work, const Operand& dst, Value result, int64_t first, int64_t count) {
    if (steps_[result.step].kind == Kind::kInput) {
        return work.move(at(dst, first), at(steps_[result.step].tensor, first), count);
    }
    std::vector<int> last_use(result.step + 1, -1);
    int64_t widest = 1;
    for (int i = result.step; i >= 0; --i) {
        if (i != result.step && last_use[i] < 0) continue;
        if (steps_[i].kind != Kind::kInput) widest = std::max(widest, size_of(steps_[i].type));
        for (Value source : steps_[i].sources) {
            last_use[source.step] = std::max(last_use[source.step], i);
        }
    }
    // The destination holds values too, unless an input is there.
    struct Place {
        Operand tensor;
        int holds;
    };
    std::vector<Place> places = {{at(dst, first), -1}};
    bool dst_is_free = !must_spare(dst, std::max(lanes_, first + count));
    std::vector<Operand> stored(result.step + 1);
    int64_t mark = work.mark();
    for (int i = 0; i <= result.step; ++i) {
        const Step& step = steps_[i];
        if (step.kind == Kind::kInput) stored[i] = at(step.tensor, first);
        if (step.kind == Kind::kInput || (i != result.step && last_use[i] < 0)) continue;
        int64_t size = size_of(step.type);
        auto fits = [&](const Place& place) {
            if (&place == &places[0] && !(dst_is_free && size == size_of(dst.type))) return false;
            if (place.holds < 0 || last_use[place.holds] < i) return true;
            return last_use[place.holds] == i && step.kind == Kind::kCall &&
                   size == size_of(steps_[place.holds].type);
        };
        size_t chosen = 0;
        if (i != result.step) {
            chosen = std::find_if(places.begin(), places.end(), fits) - places.begin();
        }
        if (chosen == places.size()) places.push_back({work.take(Type::kUint8, count * widest), i});
        places[chosen].holds = i;
        stored[i] = places[chosen].tensor.as(step.type);
        std::vector<Operand> operands = {stored[i]};
        for (Value source : step.sources) operands.push_back(stored[source.step].as(source.type));
        emit_step(work, step, operands, first, count);
    }
    work.release(mark);
}

void Formula::run(const char* call, const Operand& dst, Value result, int64_t count,
                  const Operand& scratch) {
    int64_t step = block_lanes(dst.type);
    for (const Step& each : steps_) step = std::max(step, block_lanes(each.type));
    // Whether an input overlaps the destination must not depend on the pass.
    lanes_ = count;
    in_passes(call, scratch, count, step, [&](Work& work, int64_t first, int64_t some) {
        emit(work, dst, result, first, some);
    });
}

}  // namespace npu_model::library
