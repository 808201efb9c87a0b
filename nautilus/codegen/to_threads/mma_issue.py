"""Matmuls on tensor cores, as one thread issues them."""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.addresses import SWIZZLE_ROWS
from nautilus.codegen.ir.mma_layouts import RUN, WORD, Shares, column_shares, row_shares, terms_of, width_of
from nautilus.codegen.ir.smem_descriptors import chunk_stride, group_stride, operand_axis
from nautilus.codegen.ir.thread import Address, Call, Declare, For, Name, Statement, Store, nest
from nautilus.codegen.ir.tile import Digit, Layout, Reduce
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops, packed_name, without_trivial
from nautilus.instructions import WARP
from nautilus.lang.ir.dtypes import U32, DType
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Read, Var, as_expr, as_int, less
from nautilus.lang.sema.guards import within

_LEFT_REGISTERS, _RIGHT_REGISTERS = 4, 2  # of a thread, for the fragments of one mma.sync


def issue_matmul(step: Reduce, frame: ThreadFrame) -> list[Statement]:
    """Lowers a matmul step to its instructions, with the loads or the descriptors of their operands."""
    issue = _Issue(step, frame)
    if issue.unit.reads_shared:
        return issue.by_descriptors()
    return issue.by_fragments() if issue.mma.instruction.has_word_operands else issue.by_elements()


def pack(left: Read, frame: ThreadFrame) -> list[Statement]:
    """Rounds a left operand in registers, and packs it into words as it lies."""
    array, word, count = frame.arrays[packed_name(left.tensor)], Var("$word"), WORD // left.dtype.bytes
    simplify = frame.note({word.name: (0, array.size - 1)}).simplify
    parts = tuple(Read(left.tensor, (simplify(word * count + n),), left.dtype) for n in range(count))
    store = Store(Address(array.name, word), Call("pack", parts, (left.dtype,)))
    return [For(word.name, Const(array.size), (store,), unroll=True)]


class _Issue:
    def __init__(self, step: Reduce, frame: ThreadFrame) -> None:
        assert step.mma is not None
        self.step, self.frame, self.mma, self.unit, self.dtype = step, frame, step.mma, step.mma.unit, step.value.dtype
        self.rows, self.columns, self.inner = row_shares(step), column_shares(step), step.axes[self.mma.inner]
        left, right = step.value.args
        assert isinstance(left, Read)
        assert isinstance(right, Read)
        self.left, self.right = left, right
        self.spread = ThreadLoops(step, self._outer_digits(), frame)
        self.packed = frame.arrays.get(packed_name(left.tensor))

    def _outer_digits(self) -> Layout:
        """The digits that tell one instruction from another."""
        least, terms, found = dict([*self.rows, *self.columns]), terms_of(self.step), []
        for digit in self.step.layout or ():
            if digit.axis == self.mma.inner:
                found.append(replace(digit, scale=terms, extent=digit.extent // terms))
            elif digit.scale >= least.get(digit.axis, 1):
                found.append(digit)
        return tuple(digit for digit in found if digit.extent > 1)

    def _is_transposed(self, operand: Read) -> bool:
        shared_layout, terms = self.frame.kernel.tiles[operand.tensor].shared_layout, operand_axis(operand, self.inner)
        assert shared_layout is not None
        assert terms is not None
        return shared_layout.order[-1] != terms.axis

    def _packed_left(self) -> Address:
        assert self.packed is not None
        return Address(
            self.packed.name, self.spread.at(self.spread.address(self.left).offset // (WORD // self.dtype.bytes))
        )

    def _descriptor(self, operand: Read, shares: Shares) -> Call:
        """The descriptor by which wgmma reads an operand in shared memory."""
        tile = self.frame.kernel.tiles[operand.tensor]
        assert tile.shared_layout is not None
        order, swizzle = tile.shared_layout.order, tile.shared_layout.swizzle
        if self._is_transposed(operand):
            leading, rows = chunk_stride(tile, operand, self.step, shares) * tile.dtype.bytes, SWIZZLE_ROWS
        else:
            leading, rows = 16, group_stride(tile, order, operand, self.step, shares) or 0
        sizes = map(Const, (leading, rows * swizzle, swizzle))
        return Call("descriptor", (self.spread.address(operand, swizzled=False), *sizes))

    def by_descriptors(self) -> list[Statement]:
        """A group of instructions that read the right operand, and perhaps the left, in shared memory."""
        name = self.unit.name
        total, right = self.spread.address(self.step.target), self._descriptor(self.right, self.columns)
        shape, flag = (width_of(self.step), self.dtype), int(self._is_transposed(self.right))
        pinned = [Call("pin", (Name(self.packed.name),))] if self.packed else []
        terms = sum((Var(axis.name) for axis in self.step.axes if axis.name not in self.step.target.free), start=ZERO)
        adds = [self.spread.at(less(0, terms))] if self.mma.is_fresh else []
        if self.packed:
            call = Call(f"{name}_registers", (total, self._packed_left(), right, *adds), (*shape, flag))
        else:
            flags = int(self._is_transposed(self.left)), flag
            call = Call(name, (total, self._descriptor(self.left, self.rows), right, *adds), (*shape, *flags))
        issues = nest([replace(loop, unroll=True) for loop in self.spread.loops], TRUE, [call])
        return [*pinned, Call(f"{name}_fence"), *issues, Call(f"{name}_commit")]

    def _load_matrices(self, into: Address, operand: Read, is_left: bool, count: int, start: Expr = ZERO) -> Call:
        """Loads `count` matrices of 8 rows, each 16 bytes long, by ldmatrix. Each lane gives the address of one row."""
        line, low, high = self._lanes((1, RUN), (RUN, 2), (WARP // 2, 2))
        outer, terms = (low, high) if is_left else (high * (count // 4), low)
        is_transposed = self._is_transposed(operand)
        across = start + outer * RUN + (ZERO if is_transposed else line)
        term = terms * (terms_of(self.step) // 2) + (line if is_transposed else ZERO)
        source = self.spread.address(operand, self._shifts(is_left, across, term))
        return Call("ldmatrix", (into, source), (count, is_transposed))

    def _shifts(self, is_left: bool, across: Expr, term: Expr) -> dict[str, Expr]:
        """How far along each of the step's axes an operand's element is from the first of its instruction."""
        shifts = {self.inner.name: term}
        *inner, (last, _) = self.rows if is_left else self.columns
        for at, share in inner:
            shifts[self.step.axes[at].name], across = across % share, across // share
        return shifts | {self.step.axes[last].name: across}

    def _lanes(self, *digits: tuple[int, int]) -> list[Var]:
        """Variables for digits of a lane's number, each given by its stride and its extent."""
        found = [self.frame.digit(Digit(0, 1, extent, lane)) for lane, extent in digits]
        self.spread.intervals |= {x.name: (0, extent - 1) for x, (_, extent) in zip(found, digits, strict=True)}
        self.spread.ranges = self.frame.note(self.spread.intervals)
        return found

    def _walking(self, shares: Shares) -> list[For]:
        names = {f"{self.step.axes[at].name}.{share}" for at, share in shares}
        return [replace(loop, unroll=True) for loop in self.spread.loops if loop.name in names]

    def _loops(self) -> tuple[list[For], For, list[For]]:
        """The loops from one instruction to the next: along the rows, along the columns, and all others."""
        rows, (columns,) = self._walking(self.rows), self._walking(self.columns) or [self.spread.loop("$column", 1)]
        own = {loop.name for loop in (*rows, columns)}
        return rows, columns, [replace(loop, unroll=True) for loop in self.spread.loops if loop.name not in own]

    def _fragments(self, operand: Read, loops: Sequence[For], dtype: DType, size: int) -> tuple[Declare, Address]:
        """Registers for a fragment of an operand in each iteration of some loops, and the place of the current one."""
        count, number = 1, as_expr(0)
        for loop in loops:
            count, number = count * (as_int(loop.stop) or 1), number * loop.stop + Var(loop.name)
        declared = self.frame.temporary(f"{operand.tensor}.fragments", dtype, size * count)
        return declared, Address(declared.array.name, self.spread.at(number * size))

    def by_elements(self) -> list[Statement]:
        """Instructions whose operands are too wide for ldmatrix. A lane loads two terms of two rows and a column."""
        (rows, columns, others), (term, across) = self._loops(), self._lanes((1, 4), (4, RUN))
        across_tile = without_trivial([columns])
        lefts, left = self._fragments(self.left, rows, self.dtype, _LEFT_REGISTERS)
        rights, right = self._fragments(self.right, across_tile, self.dtype, _RIGHT_REGISTERS)

        def load(into: Address, register: int, operand: Read, is_left: bool) -> Store:
            later, lower = divmod(register, 2) if is_left else (register, 0)
            shifts = self._shifts(is_left, across + lower * RUN, term + later * (terms_of(self.step) // 2))
            shape = self.frame.kernel.tiles[operand.tensor].shape
            inside = self.spread.at(within(self.spread.at(operand, shifts).args[: len(shape)], shape))
            guard = () if inside is TRUE else (inside, Const(0, self.dtype))  # for rows that only pad the instruction
            value = Read(operand.tensor, (self.spread.address(operand, shifts).offset, *guard), self.dtype)
            return Store(Address(into.array, self.spread.at(into.offset + register)), value)

        left_loads = [load(left, n, self.left, True) for n in range(_LEFT_REGISTERS)]
        right_loads = [load(right, n, self.right, False) for n in range(_RIGHT_REGISTERS)]
        body = [lefts, *nest(rows, TRUE, left_loads), rights, *nest(across_tile, TRUE, right_loads)]
        call = Call(self.unit.name, (self.spread.address(self.step.target), left, right), (self.dtype,))
        return nest(others, TRUE, [*body, *nest([*rows, *across_tile], TRUE, [call])])

    def by_fragments(self) -> list[Statement]:
        """Instructions whose operands the threads first load into registers."""
        spread, (rows, columns, others) = self.spread, self._loops()
        body: list[Statement] = []
        if self.packed:
            left = self._packed_left()
        else:
            declared, left = self._fragments(self.left, rows, U32, _LEFT_REGISTERS)
            body += [declared, *nest(rows, TRUE, [self._load_matrices(left, self.left, True, _LEFT_REGISTERS)])]
        across = as_int(columns.stop) or 1
        body.append(declared := self.frame.temporary(f"{self.right.tensor}.fragments", U32, _RIGHT_REGISTERS * across))
        runs = 2 - across % 2  # of 8 columns, in one load
        matrices = _RIGHT_REGISTERS * runs
        batch = spread.loop(f"{columns.name}.{runs}", across // runs)
        into = Address(declared.array.name, spread.at(Var(batch.name) * matrices))
        first = (Var(batch.name) * runs - Var(columns.name)) * RUN
        body += nest(without_trivial([batch]), TRUE, [self._load_matrices(into, self.right, False, matrices, first)])
        right = Address(declared.array.name, spread.at(Var(columns.name) * _RIGHT_REGISTERS))
        call = Call(self.unit.name, (spread.address(self.step.target), left, right), (self.dtype,))
        body += nest([*rows, *without_trivial([columns])], TRUE, [call])
        return nest(others, TRUE, body)
