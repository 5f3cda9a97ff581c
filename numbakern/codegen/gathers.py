"""Reading small numbers from places that are known when compiling, as quantised blocks have them.

Each function returns an operation. It reads no byte outside `size` bytes from its pointer.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from llvmlite import ir
from numba import types

from .datatypes import (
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
from .formats import FLOAT16, Format, widen
from .target import LANES, TARGET
from .vectors import operation

Places = Sequence[tuple[int, int]]  # for each lane, a byte and a shift in it
Field = tuple[int, Places]  # the first is its width in bits
REGISTER = 4 * LANES  # bytes
SEGMENT = 16  # bytes, within which every CPU can shuffle freely


def _reach(offsets: Sequence[int]) -> int:
    """The longest stretch of memory from which one shuffle can pick these bytes."""

    def moves_whole(size: int) -> bool:
        runs = [offsets[at : at + size] for at in range(0, len(offsets), size)]
        return all(list(run) == list(range(run[0], run[0] + size)) for run in runs) and all(
            (run[0] - min(offsets)) % size == 0 for run in runs
        )

    if len(offsets) >= SEGMENT and moves_whole(SEGMENT):
        return REGISTER
    is_sparse = TARGET.has_masks and len(set(offsets)) <= SEGMENT
    if is_sparse and (moves_whole(2) or TARGET.has("avx512vbmi")):
        return 2 * REGISTER
    return SEGMENT


def gather(builder: ir.IRBuilder, address: Any, offsets: Sequence[int], size: int) -> Any:
    """The bytes at `offsets`: by one load and a shuffle if they lie close, and else by halves."""
    first = min(offsets)
    window = 1 << (max(offsets) - first).bit_length()
    if window > min(_reach(offsets), size):
        middle = len(offsets) // 2
        halves = offsets[:middle], offsets[middle:]
        return joined(builder, [gather(builder, address, half, size) for half in halves])
    first = min(first, size - window)
    start = builder.bitcast(
        builder.gep(address, [I64(first)]), ir.VectorType(I8, window).as_pointer()
    )
    if window > SEGMENT and len(set(offsets)) <= SEGMENT:
        # Masked, or LLVM would cut other loads out of this one, which is slower than loading them.
        kind, wanted = ir.VectorType(I8, window), [first + i in offsets for i in range(window)]
        mask = ir.Constant(ir.VectorType(ir.IntType(1), window), wanted)
        stretch = call(
            builder, f"llvm.masked.load.v{window}i8.p0", kind, start, I32(1), mask, kind(None)
        )
    else:
        stretch = builder.load(start, align=1)
    return shuffle(builder, stretch, stretch, [offset - first for offset in offsets])


def _moved(builder: ir.IRBuilder, words: Any, shifts: Sequence[int], to: int) -> Any:
    """Each 32-bit lane with its bit `shifts[lane]` moved to bit `to`."""
    right, left = ([max(sign * (shift - to), 0) for shift in shifts] for sign in (1, -1))
    if TARGET.has_masks and any(left) and any(right):  # a rotation does both at once
        turns = ir.Constant(words.type, [(to - shift) % 32 for shift in shifts])
        return call(builder, f"llvm.fshl.v{len(shifts)}i32", words.type, words, words, turns)
    words = builder.lshr(words, ir.Constant(words.type, right))
    return builder.shl(words, ir.Constant(words.type, left))


def _bytes(builder: ir.IRBuilder, raw: Any, shifts: Sequence[int], width: int, to: int) -> Any:
    """From each byte, `width` bits at its own shift, moved to bit `to`. No CPU shifts bytes."""
    mask = constant(raw, (1 << width) - 1 << to)

    def shifted(by: Sequence[int]) -> Any:
        words = builder.bitcast(raw, ir.VectorType(I32, len(by)))
        return builder.bitcast(_moved(builder, words, by, to), raw.type)

    if all(shift == shifts[lane & ~3] for lane, shift in enumerate(shifts)):
        return builder.and_(shifted(shifts[::4]), mask)
    if width == 1:
        bits = ir.Constant(raw.type, [1 << shift for shift in shifts])
        is_set = builder.icmp_signed("==", builder.and_(raw, bits), bits)
        return builder.select(is_set, mask, raw.type(None))
    result = raw
    for shift in sorted(set(shifts)):
        lanes = [lane + len(shifts) * (own == shift) for lane, own in enumerate(shifts)]
        result = shuffle(builder, result, shifted([shift] * (len(shifts) // 4)), lanes)
    return builder.and_(result, mask)


def _words(builder: ir.IRBuilder, raw: Any, shifts: Sequence[int], width: int, to: int) -> Any:
    kind = ir.VectorType(I32, len(shifts))
    if width == 8:
        return builder.sext(raw, kind)
    words = _moved(builder, builder.zext(raw, kind), shifts, to)
    return builder.and_(words, constant(words, (1 << width) - 1 << to))


def _tops_words(offsets: Sequence[int], shifts: Sequence[int], width: int) -> bool:
    """Whether these are the top bits of every 32-bit word of a stretch, or of every second."""
    strides = {b - a for a, b in pairwise(offsets)}
    return strides in ({4}, {8}) and offsets[0] >= 7 and width < 8 and set(shifts) == {8 - width}


def words_ending(builder: ir.IRBuilder, address: Any, offsets: Sequence[int]) -> Any:
    """The 32-bit words whose last bytes lie at `offsets`, which are 4 or 8 apart."""
    stride = offsets[1] - offsets[0]
    kind = ir.VectorType(I32, len(offsets) * stride // 4)
    start = builder.gep(address, [I64(offsets[0] + 1 - stride)])
    words = builder.load(builder.bitcast(start, kind.as_pointer()), align=1)
    return shuffle(builder, words, words, range(stride // 4 - 1, kind.count, stride // 4))


def _terms(fields: Sequence[Field], lane: int) -> dict[tuple[int, int], int]:
    """A lane is the sum of (byte & mask) * 2 ** power. These are the masks, by byte and power."""
    masks, to = Counter[tuple[int, int]](), 0
    for width, places in fields:
        byte, shift = places[lane]
        masks[byte, to - shift] += (1 << width) - 1 << shift
        to += width
    return masks


def _two_fields(builder: ir.IRBuilder, address: Any, fields: Sequence[Field], size: int) -> Any:
    """Eight int32 from one segment, whose fields one multiplication of bytes joins. Or None."""
    terms = [[*_terms(fields, lane).items()] for lane in range(8)]
    offsets, powers = zip(*(key for own in terms for key, _ in own), strict=True)
    first, least = min(min(offsets), size - SEGMENT), min(*powers, 0)
    if first < 0 or max(offsets) >= first + SEGMENT or max(powers) - least > 6:
        return None
    picks, masks, factors = ([0] * 32 for _ in range(3))
    for lane, own in enumerate(terms):
        for at, ((byte, power), mask) in enumerate(own, 4 * lane):
            picks[at], masks[at], factors[at] = byte - first, mask, 1 << power - least
    start = builder.gep(address, [I64(first)])
    segment = builder.load(builder.bitcast(start, ir.VectorType(I8, SEGMENT).as_pointer()), align=1)
    both = opaque(builder, shuffle(builder, segment, segment, [*range(SEGMENT)] * 2))
    picked = call(builder, "llvm.x86.avx2.pshuf.b", both.type, both, ir.Constant(both.type, picks))
    operands = (
        builder.and_(opaque(builder, picked), ir.Constant(both.type, masks)),
        ir.Constant(both.type, factors),
    )
    sums = call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *operands)
    words = builder.bitcast(sums, ir.VectorType(I32, 8))
    return builder.lshr(words, constant(words, -least))


def bit_fields(
    fields: Sequence[Field], size: int, format: Format, lanes: int
) -> Callable[..., Any]:
    """Reads INT8 or INT32 lanes, each put together from `fields` of (width, places), lowest first.

    Fewer than eight bits are unsigned.
    """
    step, is_bytes = min(lanes, REGISTER // format.size), format.size == 1

    def register(builder: ir.IRBuilder, address: Any, first: int) -> Any:
        is_joined = len(fields) == 2 and lanes == step == 8 and not is_bytes and TARGET.is_x86
        if is_joined and (both := _two_fields(builder, address, fields, size)):
            return both
        result, to = None, 0
        for width, places in fields:
            offsets, shifts = zip(*places[first : first + step], strict=True)
            if not is_bytes and not to and _tops_words(offsets, shifts, width):
                words = words_ending(builder, address, offsets)
                part = builder.lshr(words, constant(words, 32 - width))
            else:
                raw = gather(builder, address, offsets, size)
                part = (_bytes if is_bytes else _words)(builder, raw, shifts, width, to)
            result, to = part if result is None else builder.or_(result, part), to + width
        return result

    @operation
    def read(_: Any, source: PointerTo) -> Definition:
        return each(
            VectorOf(format.computed, lanes),
            (source,),
            lambda b, at: joined(b, [register(b, at, first) for first in range(0, lanes, step)]),
        )

    return read


def halves_at(offsets: Sequence[int], size: int) -> Callable[..., Any]:
    """Reads the float16 numbers at `offsets`, as float32."""
    pairs = [offset + i for offset in offsets for i in (0, 1)]

    @operation
    def read(_: Any, source: PointerTo) -> Definition:
        def emit(builder: ir.IRBuilder, address: Any) -> Any:
            raw = gather(builder, address, pairs, size)
            return widen(builder, builder.bitcast(raw, ir.VectorType(I16, len(offsets))), FLOAT16)

        return each(VectorOf(types.float32, len(offsets)), (source,), emit)

    return read


def entries_of(builder: ir.IRBuilder, table: Sequence[int], codes: Any) -> Any:
    """For one register."""
    entries = ir.Constant(codes.type, list(table) * (LANES // 4))
    if TARGET.is_arm:
        return call(builder, "llvm.aarch64.neon.tbl1.v16i8", codes.type, entries, codes)
    if LANES > 4:
        name = "avx512.pshuf.b.512" if LANES == 16 else "avx2.pshuf.b"
        return call(builder, f"llvm.x86.{name}", codes.type, entries, codes)
    result = codes
    for code, entry in enumerate(table):
        is_code = builder.icmp_signed("==", codes, constant(codes, code))
        result = builder.select(is_code, constant(codes, entry), result)
    return result


def look_up(table: Sequence[int]) -> Callable[..., Any]:
    """Replaces int8 lanes from 0 to 15 by their entries in `table`."""

    @operation
    def replace(_: Any, codes: VectorOf) -> Definition:
        def emit(builder: ir.IRBuilder, x: Any) -> Any:
            parts = pieces(builder, x, codes.lanes // REGISTER)
            return joined(builder, [entries_of(builder, table, part) for part in parts])

        return each(codes, (codes,), emit)

    return replace


def signed_look_up(table: Sequence[int]) -> Callable[..., Any]:
    """Turns int8 lanes into int16, where `TARGET.has_bfloat16`. The top bit, a float's sign, stays
    on top, and the other seven choose from `table`.
    """

    def register(builder: ir.IRBuilder, codes: Any) -> Any:
        def entries(shift: int) -> Any:
            picked = [entry >> shift & 0xFF for entry in table]
            first, second = (ir.Constant(codes.type, picked[at : at + 64]) for at in (0, 64))
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            return call(builder, name, codes.type, first, codes, second)

        high = builder.or_(entries(8), builder.and_(codes, constant(codes, 0x80)))
        pairs = [lane + half for lane in range(REGISTER) for half in (0, REGISTER)]
        return builder.bitcast(shuffle(builder, entries(0), high, pairs), retyped(codes, I16))

    @operation
    def replace(_: Any, codes: VectorOf) -> Definition:
        def emit(builder: ir.IRBuilder, x: Any) -> Any:
            parts = pieces(builder, x, codes.lanes // REGISTER)
            return joined(builder, [register(builder, part) for part in parts])

        return each(codes.of(types.int16), (codes,), emit)

    return replace
