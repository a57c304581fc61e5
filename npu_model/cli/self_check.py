"""`npu-model self-check`."""

from npu_model.cli import options, output


def self_check(as_json: options.AsJson = False) -> int:
    """Test whether this JAX backend keeps the bits of the exact arithmetic. Exit 1 if not.

    \b
    Example:
      npu-model self-check
    """
    from npu_model import numerics

    result = numerics.self_check()
    output.show(result, result.to_dict(), as_json=as_json)
    return 0 if result.ok else output.FINDING
