// The slow path of a LayerNorm whose weight and bias are shorter than a row, and repeat along it. They are
// written out in the workspace at full width, where the row kernel finds them like any others.
#ifndef NK_ROW_NORM_REPEATED_PARAMETERS_H
#define NK_ROW_NORM_REPEATED_PARAMETERS_H

#include "streams.h"

namespace nk {

__aicore__ inline void RepeatParameters(const RowTiling& tiling, const Operands& operands,
                                        const UnifiedBuffer& ub) {
    if (tiling.period == 0) {
        return;
    }
    const Bytes buffer = ub.BytesAt(0);
    for (uint32_t index = kWeight; index <= kBias; ++index) {
        const auto role = static_cast<Role>(index);
        for (uint32_t column = 0; tiling.arrays[role].workspace > 0 && column < tiling.period;
             column += kRepeatedColumns) {
            const uint32_t columns = Smaller(kRepeatedColumns, tiling.period - column);
            operands.Own(role, tiling.arrays[role].type).CopyIn(buffer, RowTile(column, columns));
            Fence<HardEvent::MTE2_MTE3>();
            for (int64_t start = AscendC::GetBlockIdx() * tiling.period; start < tiling.partition.width;
                 start += AscendC::GetBlockNum() * tiling.period) {
                operands[role].CopyOut(buffer, RowTile(start + column, columns));
            }
            Fence<HardEvent::MTE3_MTE2>();
        }
    }
    AscendC::SyncAll();
}

}  // namespace nk

#endif  // NK_ROW_NORM_REPEATED_PARAMETERS_H
