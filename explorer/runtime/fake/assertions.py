"""Tells an assertion, such as `if (x < 0).any(): raise ...`, from a real branch, by reading the bytecode.

Working code passes its assertions, so their conditions can be answered without data.
"""

import dis
import sys
from types import FrameType

from explorer.runtime.core.source import origin_of

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_TESTS = ("TO_BOOL", "COMPARE_OP") if sys.version_info >= (3, 13) else ()  # earlier, the jump itself calls `bool`
_HANDLERS_COME_LAST = sys.version_info >= (3, 12)  # an exception handler's jump back is then no loop


def passing_answer(frame: FrameType) -> bool | None:
    """For the condition that a frame is now testing, the answer that avoids a `raise`. None if both or neither do."""
    if origin_of(frame.f_code.co_filename) == "torch":  # torch raises and catches errors to choose a fallback
        return None
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname != "EXTENDED_ARG"]
    test, *rest = [each for each in code if each.offset >= frame.f_lasti]
    if test.opname in _TESTS:
        test, *rest = rest
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    if _is_in_a_while(code, test.offset):  # the `raise` may be the loop's only end
        return None
    jump_raises = _raises([each for each in code if each.offset >= test.argval])
    if jump_raises == _raises(rest):
        return None
    answer_that_jumps = test.opname.endswith("_TRUE")
    return not answer_that_jumps if jump_raises else answer_that_jumps


def _is_in_a_while(code: list[dis.Instruction], offset: int) -> bool:
    """Whether some jump leads back over an instruction, other than to the head of a `for`."""
    for each in code:
        if each.opname == "PUSH_EXC_INFO" and _HANDLERS_COME_LAST:
            break
        if each.opcode in _JUMPS and each.argval <= offset <= each.offset:
            target = next(other for other in code if other.offset >= each.argval)
            if target.opname != "FOR_ITER":
                return True
    return False


def _raises(code: list[dis.Instruction]) -> bool:
    """Whether these instructions lead straight to a `raise`."""
    for each in code:
        if each.opname == "RAISE_VARARGS":
            return True
        if each.opcode in _JUMPS or each.opname.startswith(("RETURN", "YIELD", "RERAISE")):
            break
    return False
