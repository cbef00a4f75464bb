"""Lark rules for members that come in any order, such as a JSON object's or a call's `<parameter>` tags.

Plain rules would need one rule for each subset of the members. llguidance's parametric rules (`rule::_`) carry an
integer instead, in which each member that has been written sets a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

BITS = 64  # the width of a rule's parameter in llguidance
_LARGEST_REPEAT = 2**31 - 1  # the counts in its Lark have 32 bits


@dataclass(frozen=True)
class Members:
    """Each member, the separator and the closing are Lark expressions."""

    required: Sequence[str]
    optional: Sequence[str]
    separator: str = '""'
    closing: str = '""'
    others: Sequence[str] = ()  # these may come any number of times
    others_wait: bool = False  # whether `others` come only once every required member has


def any_order(rule: str, members: Members) -> list[str]:
    """Defines `rule` as the members in any order, and then the closing.

    No small grammar can remember more members than there are bits. Beyond that, no member is ever shut out:
    required ones come in blocks of `BITS`, and an optional one without a bit may come anywhere, even twice.
    """
    spare_bits = max(BITS - len(members.required), 0)
    tracked = [*members.required, *members.optional[:spare_bits]]
    untracked = members.optional[spare_bits:]
    separator = members.separator
    early = f"{rule}_early"  # what needs no bit, while a required member is missing
    late = f"{rule}_late"  # what needs no bit, once none is missing
    early_members = [*untracked, *(() if members.others_wait and members.required else members.others)]
    late_members = [*untracked, *members.others]
    rules = [_choice(name, found) for name, found in ((early, early_members), (late, late_members)) if found]
    early_run = f"({separator} {early})*" if early_members else ""
    late_run = f"({separator} {late})*" if late_members else ""

    blocks = []
    for start in range(0, len(tracked), BITS):
        block = tracked[start : start + BITS]
        member = f"{rule}_member_{start}"
        after = f"{rule}_after_{start}"
        is_last = start + BITS >= len(tracked)
        is_whole = _all_set(min(len(members.required) - start, BITS))
        run = late_run if is_last else early_run
        endings = [
            f"{early_run} {separator} {member}::_ %if not({is_whole})",
            f"{run} {separator} {member}::_ %if and({is_whole}, not({_all_set(len(block))}))",
            f"{run} {members.closing if is_last else separator} %if {is_whole}",
        ]
        choices = [f"{each} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(block)]
        rules += [_choice(f"{member}::_", choices), _choice(f"{after}::_", endings)]
        blocks.append(f"{member}::0")

    starts = []
    if blocks:
        lead = f"({early} {separator})*" if early_members else ""
        starts.append(" ".join([lead, *blocks]))
    if not members.required:
        starts.append(f"({late} {late_run})? {members.closing}" if late_members else members.closing)
    return [_choice(rule, starts), *rules]


def can_count(members: Members, fewest: int, most: int | None) -> bool:
    """Returns whether the bits suffice for `counted_any_order`."""
    return len(members.required) + len(members.optional) + _counter_bits(fewest, most) <= BITS


def counted_any_order(rule: str, members: Members, fewest: int, most: int | None) -> list[str]:
    """Works like `any_order`, and counts `fewest` to `most` members besides the required ones in the top bits."""
    member = f"{rule}_member"
    if not (members.required or members.optional):  # a map may be long, and recursion takes parser items
        more = repeated(f"{members.separator} {member}", fewest, most, written=1)
        return [f"{rule}: ({member} {more}){'' if fewest else '?'} {members.closing}", _choice(member, members.others)]
    counted = f"{rule}_counted"
    after = f"{rule}_after"
    counter = f"[{BITS - _counter_bits(fewest, most)}:{BITS}]"
    is_whole = _all_set(len(members.required))
    has_room = "true" if most is None else f"lt({counter}, {most})"
    has_unused = "true" if members.others else f"not({_all_set(len(members.required) + len(members.optional))})"

    choices = [f"{each} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members.required)]
    for bit, each in enumerate(members.optional, len(members.required)):
        choices.append(f"{each} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
    may_come = f"and({is_whole}, {has_room})" if members.others_wait else has_room
    choices += [f"{each} {counted}::_ %if {may_come}" for each in members.others]
    endings = [
        f"{members.separator} {member}::_ %if or(not({is_whole}), and({has_room}, {has_unused}))",
        f"{members.closing} %if and({is_whole}, ge({counter}, {fewest}))",
    ]
    starts = [f"{member}::0"] if members.required or fewest else [f"{member}::0", members.closing]
    return [
        _choice(rule, starts),
        _choice(f"{member}::_", choices),
        # Without a condition, llguidance takes this rule for an alias and drops the increment.
        f"{counted}::_: {after}::incr({counter}) %if ge({counter}, 0)",
        _choice(f"{after}::_", endings),
    ]


def repeated(expression: str, fewest: int, most: int | None, written: int) -> str:
    """The rest of a list of `fewest` to `most` elements, of which some are `written`."""
    if most == written:
        return ""
    limit = "" if most is None else min(most - written, _LARGEST_REPEAT)
    return f"({expression}){{{max(fewest - written, 0)},{limit}}}"


def _counter_bits(fewest: int, most: int | None) -> int:
    """The counter saturates, so it need only reach the larger bound."""
    return max(fewest, most or 1).bit_length()


def _all_set(count: int) -> str:
    return f"is_ones([0:{count}])" if count > 0 else "true"


def _choice(rule: str, alternatives: Sequence[str]) -> str:
    return f"{rule}: " + " | ".join(alternatives)
