"""The instructions that copy between memories. A chip's constants say which paths it has."""

from npu_model.isa.instruction import WRITE, CopyCost, Instruction, Parameter, move
from npu_model.isa.types import ALIGNMENT, BLOCK_BYTES
from npu_model.isa.vector import MOVABLE

_ANYWHERE = ("GM", *ALIGNMENT)
DST, SRC = Parameter("dst", WRITE, memories=_ANYWHERE), Parameter("src0", memories=_ANYWHERE)
IN_BLOCKS = (DST._replace(unit_bytes=BLOCK_BYTES), SRC)

DATA_COPY = Instruction("data_copy", None, CopyCost(), IN_BLOCKS, MOVABLE, move)
DATA_COPY_PAD = Instruction(
    "data_copy_pad",
    None,
    CopyCost(),
    (DST._replace(aligned_repeats=True), SRC._replace(aligned_repeats=True)),
    {family: MOVABLE[family] for family in ("A2", "950")},
    move,
)
DATA_COPY_ND2NZ = Instruction(
    "data_copy_nd2nz",
    None,
    CopyCost("nd2nz_request_cycles", merges=False),
    (DST, SRC),
    MOVABLE,
    move,
)
DATA_COPY_TRANSPOSED = Instruction(
    "data_copy_transposed",
    None,
    CopyCost(one_burst=True),
    (DST, SRC),
    {"950": MOVABLE["950"]},
    move,
)
