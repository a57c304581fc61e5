"""The vector unit's mask register, and the mode that says how it is read."""

from npu_model.isa.instruction import FixedCost, Instruction, Mode

# Every call that takes a mask sets the register anew, so one that is left set harms no other.
VECTOR_MASK = Mode("the vector mask", "reset_mask", harmful=False)
COUNTER_MODE = Mode("counter mode", "set_mask_norm", harmful=True)

SETTING = FixedCost(issue="vector_setting_cycles")

SET_VECTOR_MASK = Instruction("set_vector_mask", "V", SETTING, mode=VECTOR_MASK)
RESET_MASK = Instruction("reset_mask", "V", SETTING, mode=VECTOR_MASK)
SET_MASK_COUNT = Instruction("set_mask_count", "V", SETTING, mode=COUNTER_MODE)
SET_MASK_NORM = Instruction("set_mask_norm", "V", SETTING, mode=COUNTER_MODE)
