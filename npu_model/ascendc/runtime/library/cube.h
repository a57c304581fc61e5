// The cube core's part of a Matmul: GM to L1 by panels, L1 to L0 by steps, one Mmad a step, and the
// sums out. All of a core's Matmul objects share its memories, as they do on the chip.
#pragma once

#include "npu_model/library/matmul_engine.h"
#include "work.h"

namespace npu_model::library {

// Leaves a tile's sums in L0C, held for `owner`, or in `own_sums` if the kernel has set that.
void multiply(const void* owner, const Product& product, const Tile& tile, bool accumulates,
              const Operand& own_sums = {});
// Writes the sums that `owner` last computed. The target starts at the tile.
void write_sums(const void* owner, const Product& product, const Tile& tile, const Target& target);
// Lets other objects have the sums' place.
void give_up_sums(const void* owner);
// Waits for every buffer that was given back, so that no flag is left set.
void settle_cube();

// Where a tile starts within a whole result.
Target part_of(const Target& whole, const Tile& tile);
// The place of an element, which may be half a byte.
Operand element_of(const Factor& factor, int64_t row, int64_t column);

}  // namespace npu_model::library
