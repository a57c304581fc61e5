"""The instructions that order other instructions: flags, barriers and queues."""

from npu_model.isa.instruction import FixedCost, Instruction, Limit

SET, WAIT = "set", "wait"
# In mode 4 the cube core adds this to an id to mean its second vector core.
SECOND_VECTOR_CORE = 16

_FLAG, _QUEUE = FixedCost("flag_issue_cycles"), FixedCost("issue_cycles")
_EVENT_IDS = (Limit("event_id", most=7),)

SET_FLAG = Instruction("set_flag", None, _FLAG, limits=_EVENT_IDS, signal=SET)
WAIT_FLAG = Instruction("wait_flag", None, _FLAG, limits=_EVENT_IDS, signal=WAIT)
CROSS_CORE_SET_FLAG = Instruction("cross_core_set_flag", None, _FLAG, signal=SET)
CROSS_CORE_WAIT_FLAG = Instruction("cross_core_wait_flag", None, _FLAG, signal=WAIT)
PIPE_BARRIER = Instruction("pipe_barrier", None, _FLAG)

ALLOC_TENSOR = Instruction("alloc_tensor", "S", _QUEUE)
EN_QUE = Instruction("en_que", "S", _QUEUE)
DE_QUE = Instruction("de_que", "S", _QUEUE)
FREE_TENSOR = Instruction("free_tensor", "S", _QUEUE)
