"""The ways in which running a source can end without a result."""


class CompileError(ValueError):
    """The source does not compile. The message is the compiler's first, with its file and line."""


class NotModelledError(ValueError):
    """The source uses a call or a mode that the model does not have, or passes a stated limit."""


class KernelError(ValueError):
    """The program crashed, ran past its time limit, or made a call that no chip would take."""
