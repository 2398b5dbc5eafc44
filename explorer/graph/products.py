"""Which operators may hold a matrix product. Only those have FLOPs; views, copies and elementwise work count 0."""

import functools
import re

_PRODUCT = re.compile(
    r"(^|_)(\w*mm|\w*mv|v?dot|vecdot|tensordot|matmul|einsum|inner|(bi|tri)?linear(?!1d)|s?addr|cov|corrcoef|"
    r"conv(\dd|olution)?|attention|transformer|rnn|lstm|gru|[cp]dist|euclidean|fft|i?stft|linalg|"
    r"cholesky|inverse|pinverse|solve|svd|qr|geqrf|or[gm]qr|s?logdet|det|lu|matrix|affine_grid)(_|$)"
)
# These match the pattern and multiply no matrices. A fused cell only applies the gates to products made before it.
_NO_PRODUCT = re.compile(
    r"upsample|_norm|_cross|_errors|_diagonal|_(gru|lstm)_cell_backward|fused_\w+_cell|_flatten|freq|shift|matrix_H"
)
# Namespaces of torch's own operators that only move data or steer a program.
_MOVING = re.compile(r"_?(c10d\w*|prims?|profiler|operator|builtins|dtensor|fsdp)")


@functools.cache
def may_multiply(name: str) -> bool:
    """Whether an operator may do work that counts as FLOPs. An operator from outside aten may do anything.

    >>> [may_multiply(name) for name in ("aten.addmm.default", "aten.relu.default", "mylib.kernel.default")]
    [True, False, True]
    """
    namespace, _, rest = name.partition(".")
    if namespace != "aten":
        return not _MOVING.fullmatch(namespace)
    base = rest.partition(".")[0]
    return bool(_PRODUCT.search(base)) and not _NO_PRODUCT.search(base)
