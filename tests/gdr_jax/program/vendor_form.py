"""Rewrites a program's listing in the form of the traces taken from the vendor's kernel."""

RENAMED = {
    "trans_data_to_5hd": "TransDataTo5HD",
    "pipe_barrier": "Barrier",
    "set_flag": "Flag",
    "en_que": "EnQueDeQue",
}
# The traces show a set with its wait, and EnQue with DeQue, as one row.
SECOND_HALVES = ("wait_flag", "de_que")


def vendor_rows(program):
    """The rows of core 0, with chunks numbered across its work items."""
    chunk, stage = -1, None
    for call in program.listing():
        if call.core != "core 0":
            break
        if call.stage != stage and call.stage == program.stages[0]:
            chunk += 1
        stage = call.stage
        if call.call in SECOND_HALVES or call.call.startswith("scalar_"):
            continue
        op = _op(call)
        queue = op.endswith(("Tensor", "Que"))
        repeats, size = _amounts(call, op)
        row = {"chunk": chunk, "phase": program.stages.index(stage) + 1, "op": op}
        row |= {"pipe": "queue" if queue else call.pipe, "repeats": repeats, "size": size}
        for name in ("dst", "src0", "src1"):
            operand = getattr(call, name)
            if operand is None or operand.memory == "REG":
                row |= {name: "", f"{name}_at": "", f"{name}_span": ""}
            else:
                place = operand.buffer if operand.memory == "GM" else operand.memory
                row |= {name: place, f"{name}_at": operand.at, f"{name}_span": operand.span}
        yield row


def _op(call):
    match call.call:
        case "data_copy":
            return f"Copy_{call.src0.memory}_{call.dst.memory}"
        case "data_copy_nd2nz":
            return "Copy_GM_L1_Nd2Nz"
        case "load_data":
            return f"LoadData_{call.dst.memory[-1]}"
        case "mmad":
            return "Mmad_acc" if call.reads_dst else "Mmad_init"
        case "cast":
            return "Cast_widen" if call.dst.dtype == "float32" else "Cast_narrow"
        case "get_value":
            return f"GetValue_{call.src0.memory}"
        case "set_value":
            return f"SetValue_{call.dst.memory}"
    return RENAMED.get(call.call, call.call.title().replace("_", ""))


def _amounts(call, op):
    dst = call.src0 if op == "WholeReduceSum" else call.dst
    if dst is None:
        return 0, 0
    size_bytes = dst.elements * (4 if dst.dtype == "float32" else 2)
    if op.startswith("Mmad"):
        depth = call.src0.elements // (16 * dst.repeats)
        return dst.elements * depth // 4096, dst.elements * depth
    if op.endswith("Nd2Nz"):
        return -(-dst.repeats // 32) * -(-dst.elements // dst.repeats // 32), size_bytes
    if op.startswith(("Copy", "LoadData")):
        return dst.repeats, size_bytes
    return 0 if "Value" in op else dst.repeats, dst.elements
