"""Reading weights from a grid: one code picks a point of several sizes, and other bits give signs.

An *octet* is eight neighbouring weights, which share a byte of signs.

Each point costs a load, so all the rest is done on whole vectors. No gather instruction is used:
on most CPUs it is slower than the loads that it stands for.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from hashlib import sha256
from typing import Any

from llvmlite import ir
from numba import types

from .datatypes import (
    ADDRESS,
    I8,
    I16,
    I32,
    I64,
    Definition,
    PointerTo,
    VectorOf,
    call,
    constant,
    each,
    joined,
    opaque,
    pieces,
    retyped,
    shuffle,
)
from .gathers import REGISTER, SEGMENT, Field, Places, entries_of, gather, words_ending
from .target import LANES, TARGET
from .vectors import operation

_OCTETS = REGISTER // 8  # in a register
_PARITY = [nibble.bit_count() % 2 << 7 for nibble in range(16)]


def _load(builder: ir.IRBuilder, address: Any, offset: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [offset]), kind.as_pointer()), align=1)


def _deposited(builder: ir.IRBuilder, bits: Any, width: int, to: int) -> Any:
    """The lowest four fields of `width` bits, each at bit `to` of its own 16."""
    masks = [(1 << width) - 1 << to + 16 * i for i in range(4)]
    if TARGET.has_fast_deposit:
        return call(builder, "llvm.x86.bmi.pdep.64", I64, bits, I64(sum(masks)))
    moved = (builder.shl(bits, I64(to + (16 - width) * i)) for i in range(4))
    return reduce(builder.or_, map(builder.and_, moved, map(I64, masks)))


def _code(builder: ir.IRBuilder, address: Any, fields: Sequence[Field], number: int) -> Any:
    """Loads are the limit, so four neighbours ask for the same one, which LLVM does once."""

    def word(offset: int, size: int) -> Any:
        bits = _load(builder, address, I64(offset), ir.IntType(8 * size))
        return opaque(builder, builder.zext(bits, I64))

    ((width, places), *others), first = fields, number & ~3
    step = 8 if width == 8 else 16
    bits = word(places[first][0], step // 2)
    if others:  # higher bits, which lie end to end in eight bytes
        [(more, highs)] = others
        start, (byte, shift) = highs[0][0], highs[first]
        high = builder.lshr(word(start, 8), I64(8 * (byte - start) + shift))
        bits = builder.or_(_deposited(builder, bits, 8, 0), _deposited(builder, high, more, 8))
        width = step = 16
        bits = opaque(builder, bits)
    if number > first:  # hidden, or LLVM takes high-byte registers, of which there are too few
        bits = opaque(builder, builder.lshr(bits, I64(step * (number - first))))
    is_alone = number - first == 3 and width == step
    return bits if is_alone else builder.and_(bits, I64((1 << width) - 1))


def _table(builder: ir.IRBuilder, content: bytes) -> Any:
    name = f"grid.{sha256(content).hexdigest()[:16]}"
    if name not in builder.module.globals:
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(content)), name)
        table.initializer = table.value_type(bytearray(content))
        table.global_constant, table.linkage, table.align = True, "linkonce_odr", 64
    return builder.bitcast(builder.module.globals[name], ADDRESS)


def _points(builder: ir.IRBuilder, table: Any, codes: Iterator[Any], point: int) -> Any:
    """One register of them, each of `point` bytes."""
    kind, segments = ir.VectorType(ir.IntType(8 * point), SEGMENT // point), []
    for _ in range(REGISTER // SEGMENT):
        segment = kind(None)
        for lane in range(kind.count):
            entry = _load(builder, table, builder.mul(next(codes), I64(point)), kind.element)
            segment = opaque(builder, builder.insert_element(segment, entry, I32(lane)))
        segments.append(segment)
    return builder.bitcast(joined(builder, segments), ir.VectorType(I8, REGISTER))


def _sevens(builder: ir.IRBuilder, address: Any, places: Places) -> Any:
    """As bytes. They top a run of 16-bit words, or lie in fours at the foot of 32-bit ones."""
    if len({shift for _, shift in places}) == 1:
        words = _load(builder, address, I64(places[0][0] - 1), ir.VectorType(I16, len(places)))
        return builder.trunc(builder.lshr(words, constant(words, 9)), retyped(words, I8))
    words = words_ending(builder, address, [at + 3 for at, _ in places[::4]])
    kind = ir.VectorType(I16, len(places) // 2)
    low, high = (builder.bitcast(builder.shl(words, constant(words, n)), kind) for n in (0, 2))
    pairs = shuffle(builder, low, high, [i + i % 2 * kind.count for i in range(kind.count)])
    first = builder.and_(pairs, constant(pairs, 0x7F))
    second = builder.and_(builder.add(pairs, pairs), constant(pairs, 0x7F00))
    return builder.bitcast(builder.or_(first, second), ir.VectorType(I8, len(places)))


def _made_even(builder: ir.IRBuilder, sevens: Any) -> Any:
    count = sevens.type.count
    pairs = builder.bitcast(sevens, ir.VectorType(I16, count // 2))  # no CPU shifts bytes
    folded = builder.bitcast(
        builder.xor(pairs, builder.lshr(pairs, constant(pairs, 4))), sevens.type
    )
    nibbles = builder.and_(folded, constant(folded, 15))
    filled = shuffle(builder, nibbles, nibbles, [i % count for i in range(max(REGISTER, count))])
    parts = pieces(builder, filled, filled.type.count // REGISTER)
    eighths = joined(builder, [entries_of(builder, _PARITY, part) for part in parts])
    return opaque(builder, builder.or_(sevens, shuffle(builder, eighths, eighths, range(count))))


def _signed(builder: ir.IRBuilder, sizes: Any, signs: Any, octets: Sequence[int]) -> Any:
    """One register, of these octets. `signs` has the bytes of all."""
    if LANES == 8 and [octet // 8 % 2 for octet in octets] == [0, 0, 1, 1]:
        # One move between the segments then serves all the registers.
        order = sorted(range(signs.type.count), key=lambda octet: octet // 8 % 2)
        signs = opaque(builder, shuffle(builder, signs, signs, order))
        octets = list(map(order.index, octets))
    spread = shuffle(builder, signs, signs, [octet for octet in octets for _ in range(8)])
    bit = builder.and_(spread, spread.type([1 << lane % 8 for lane in range(REGISTER)]))
    if LANES == 8:  # 127 is positive, and negative with any one bit added
        negative = builder.add(bit, constant(bit, 127))
        return call(builder, "llvm.x86.avx2.psign.b", sizes.type, sizes, negative)
    return builder.select(builder.icmp_signed("!=", bit, bit.type(None)), builder.neg(sizes), sizes)


def grid_points(
    grid: bytes, codes: Sequence[Field], signs: Field, size: int, octets: Sequence[int]
) -> Callable[..., Any]:
    """Reads these `octets` as int8 lanes, and no byte outside `size` bytes from its pointer.

    `grid` has a point for every code. `codes` has a place for each point that lies there, and
    `signs` for each octet. A bit is set for a negative weight. If there are only seven, the eighth
    makes their count even. Codes lie in fours, each in a byte or at the foot of two.
    """
    point, (sign_bits, places) = len(grid) >> sum(width for width, _ in codes), signs
    # Registers that share loads of codes are filled one after the other.
    starts = sorted(range(0, len(octets), _OCTETS), key=lambda at: octets[at])
    in_turn = [octet for at in starts for octet in octets[at : at + _OCTETS]]
    wanted = [(8 * octet + i) // point for octet in in_turn for i in range(0, 8, point)]

    def emit(builder: ir.IRBuilder, address: Any) -> Any:
        table, hidden = _table(builder, grid), opaque(builder, address)
        numbers = (_code(builder, hidden, codes, number) for number in wanted)
        if sign_bits == 8:
            sign_bytes = gather(builder, address, [at for at, _ in places], size)
        else:
            sign_bytes = _made_even(builder, _sevens(builder, address, places))
        registers = {}
        for at in starts:
            sizes = _points(builder, table, numbers, point)
            registers[at] = _signed(builder, sizes, sign_bytes, octets[at : at + _OCTETS])
        return joined(builder, [registers[at] for at in sorted(starts)])

    @operation
    def read(_: Any, source: PointerTo) -> Definition:
        return each(VectorOf(types.int8, 8 * len(octets)), (source,), emit)

    return read
