"""A SIMD register of floats, whose arithmetic writes LLVM instructions.

Running a formula on `Lanes` inside a Numba intrinsic compiles it to vector code, with no
reliance on the auto-vectoriser. Methods are named as on `torch.Tensor`, so that the same
formula also runs on tensors.
"""

import math
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from approx.backends.rows import DOUBLE, SINGLE, Precision

LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469057e-4
"""ln 2 in two parts, of which the first times an exponent is exact."""


def broadcast_constant(vector_type: ir.VectorType, number: float) -> ir.Constant:
    return ir.Constant(vector_type, number)


@dataclass(frozen=True)
class Mask:
    """One truth value per lane."""

    builder: ir.IRBuilder
    value: ir.Value

    def __and__(self, other: Mask) -> Mask:
        return Mask(self.builder, self.builder.and_(self.value, other.value))

    def __invert__(self) -> Mask:
        return Mask(self.builder, self.builder.not_(self.value))

    def any(self) -> ir.Value:
        return cgutils.is_not_null(
            self.builder, self.builder.bitcast(self.value, ir.IntType(self.value.type.count))
        )


@dataclass(frozen=True)
class Lanes:
    """One float per lane."""

    builder: ir.IRBuilder
    value: ir.Value
    # A product remembers its factors so that a sum can fuse it. Left to LLVM, fusion would
    # depend on the surrounding code, and `decompose` would differ from `bald` in the last bit.
    factors: tuple[Lanes, Lanes] | None = None

    @property
    def precision(self) -> Precision:
        return DOUBLE if self.value.type.element == ir.DoubleType() else SINGLE

    def _convert_operand(self, other: Lanes | float) -> Lanes:
        return (
            other
            if isinstance(other, Lanes)
            else self._wrap_value(broadcast_constant(self.value.type, float(other)))
        )

    def _wrap_value(self, value: ir.Value) -> Lanes:
        return Lanes(self.builder, value)

    def _call_intrinsic(self, name: str, *operands: Lanes) -> Lanes:
        signature = ir.FunctionType(self.value.type, [self.value.type] * len(operands))
        function = cgutils.get_or_insert_function(
            self.builder.module,
            signature,
            f"llvm.{name}.v{self.value.type.count}f{self.precision.bits}",
        )
        return self._wrap_value(self.builder.call(function, [lanes.value for lanes in operands]))

    def _emit_comparison(self, operator: str, other: Lanes | float) -> Mask:
        value = self.builder.fcmp_ordered(operator, self.value, self._convert_operand(other).value)
        return Mask(self.builder, value)

    def __add__(self, other: Lanes | float) -> Lanes:
        other = self._convert_operand(other)
        for product, addend in ((self, other), (other, self)):
            if product.factors:
                return self._call_intrinsic("fmuladd", *product.factors, addend)
        return self._wrap_value(self.builder.fadd(self.value, other.value))

    def __neg__(self) -> Lanes:
        if self.factors:
            return -self.factors[0] * self.factors[1]
        return self._wrap_value(self.builder.fneg(self.value))

    def __abs__(self) -> Lanes:
        return self._call_intrinsic("fabs", self)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self + -other

    def __rsub__(self, other: float) -> Lanes:
        return -self + other

    def __mul__(self, other: Lanes | float) -> Lanes:
        other = self._convert_operand(other)
        return Lanes(self.builder, self.builder.fmul(self.value, other.value), (self, other))

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._wrap_value(self.builder.fdiv(self.value, self._convert_operand(other).value))

    def __rtruediv__(self, other: float) -> Lanes:
        return self._convert_operand(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Lanes | float) -> Mask:
        return self._emit_comparison("<", other)

    def __gt__(self, other: Lanes | float) -> Mask:
        return self._emit_comparison(">", other)

    def __ge__(self, other: Lanes | float) -> Mask:
        return self._emit_comparison(">=", other)

    def where(self, condition: Mask, other: Lanes | float) -> Lanes:
        return self._wrap_value(
            self.builder.select(condition.value, self.value, self._convert_operand(other).value)
        )

    def clamp_min(self, other: Lanes | float) -> Lanes:
        return self.where(self > other, other)

    def clamp_max(self, other: Lanes | float) -> Lanes:
        return self.where(self < other, other)

    def broadcast_each_lane(self) -> list[Lanes]:
        """For each lane, its number in all of them."""
        index_type = ir.VectorType(ir.IntType(32), self.value.type.count)
        return [
            self._wrap_value(
                self.builder.shuffle_vector(
                    self.value, self.value, broadcast_constant(index_type, lane)
                )
            )
            for lane in range(index_type.count)
        ]

    def exp(self) -> Lanes:
        """2ⁿ times the Taylor series of what is left. It overflows and underflows as it should."""
        magnitude_limit = 12 - 1.1 * math.log(self.precision.tiny)
        x = self._convert_operand(-magnitude_limit).where(
            self < -magnitude_limit,
            self._convert_operand(magnitude_limit).where(self > magnitude_limit, self),
        )
        n = self._call_intrinsic("rint", x * math.log2(math.e))
        degree = 7 if self.precision == SINGLE else 13
        rest, series = (
            x - n * LN2_HIGH - n * LN2_LOW,
            self._convert_operand(1 / math.factorial(degree)),
        )
        for power in reversed(range(degree)):
            series = series * rest + 1 / math.factorial(power)
        half = self._call_intrinsic("rint", n * 0.5)
        return series * half._compute_power_of_two() * (n - half)._compute_power_of_two()

    def align_exponent(self, target: Lanes) -> tuple[Lanes, Lanes]:
        builder, integers = self.builder, self._integers
        shift = broadcast_constant(integers, self.precision.fraction_bits)
        bits, target_bits = (builder.bitcast(x.value, integers) for x in (self, target))
        half = broadcast_constant(integers, 1 << self.precision.fraction_bits - 1)
        exponent = builder.ashr(builder.add(builder.sub(target_bits, bits), half), shift)
        aligned = builder.add(bits, builder.shl(exponent, shift))
        if self.precision == SINGLE:
            converted = builder.sitofp(exponent, self.value.type)
            return self._wrap_value(converted), self._from_bits(aligned)
        # AVX2 cannot convert 64-bit integers, so read e as the low bits of a large float.
        offset = self._convert_operand(1.5 * 2.0**self.precision.fraction_bits)
        shifted = builder.add(exponent, builder.bitcast(offset.value, integers))
        return self._from_bits(shifted) - offset, self._from_bits(aligned)

    def _compute_power_of_two(self) -> Lanes:
        fraction_bits, bias = self.precision.fraction_bits, 1 - math.log2(self.precision.tiny)
        bits = self.builder.bitcast((self + (2.0**fraction_bits + bias)).value, self._integers)
        return self._from_bits(
            self.builder.shl(bits, broadcast_constant(self._integers, fraction_bits))
        )

    @property
    def _integers(self) -> ir.VectorType:
        return ir.VectorType(ir.IntType(self.precision.bits), self.value.type.count)

    def _from_bits(self, bits: ir.Value) -> Lanes:
        return self._wrap_value(self.builder.bitcast(bits, self.value.type))


class Variable:
    """`Lanes` that loops and branches can change. LLVM keeps it in registers."""

    def __init__(self, initial: Lanes) -> None:
        self._builder = initial.builder
        terminator = self._builder.block.terminator
        self._address = cgutils.alloca_once(self._builder, initial.value.type)
        # Allocating moves the builder to the end of the block, even past its last branch.
        if terminator is not None:
            self._builder.position_before(terminator)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._address))

    def set(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._address)
