"""Makes an Algorithm from a def and the values of its sizes, types and consts. It runs all of semantic analysis."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, product

from nautilus.errors import ArgumentError, ProgramError, suggest
from nautilus.lang.arith.overflow import Wrapping, launch_limits
from nautilus.lang.arith.prover import Givens
from nautilus.lang.arith.simplify import evaluate, is_wrapped
from nautilus.lang.ir.algorithm import Algorithm, Assertion, SizeLimit, Stage, Tensor, Written, updated_by
from nautilus.lang.ir.dtypes import F32, I32, DType
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, Var, at_most, nodes, select
from nautilus.lang.ir.limits import LONGEST_AXIS_IN_32_BITS, MAX_DYNAMIC_SIZE, MAX_FILE_OPERATIONS
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.assertions import inline_into_assertions
from nautilus.lang.sema.bounds import Regions, unguarded_gather
from nautilus.lang.sema.cse import share_reductions
from nautilus.lang.sema.drafts import Drafts
from nautilus.lang.sema.elaborate import Elaborator
from nautilus.lang.sema.expand import Expansion, scalar_argument
from nautilus.lang.sema.extents import TensorSymbol, declared
from nautilus.lang.sema.guards import conditional_reads
from nautilus.lang.sema.integer_sums import narrow_sums
from nautilus.lang.sema.patches import PatchDraft, finished_patches, settle_patch, stored_shapes
from nautilus.lang.sema.recurrences import ordered
from nautilus.lang.sema.signature import Mismatch, Signature
from nautilus.lang.sema.tables import inline_tables
from nautilus.lang.sema.types import Value, weakened
from nautilus.lang.sema.weak_stages import settle_weak_stages
from nautilus.lang.syntax.ast import Definition, Program

_MAX_TYPINGS = 16  # that `check` tries for a def with type variables


def specialize(
    program: Program, definition: Definition, bindings: Mapping[str, int | DType], dynamic: Iterable[str] = ()
) -> Algorithm:
    """Returns the Algorithm of a def. The sizes named in `dynamic` stay variables, whatever `bindings` says of them."""
    dynamic = dynamic_sizes(definition, dynamic)
    given: dict[str, Expr | DType] = {name: v if isinstance(v, DType) else Const(v) for name, v in bindings.items()}
    names = (*definition.sizes, *(param.name.text for param in definition.consts), *definition.type_variables)
    given = {name: given[name] for name in names if name in given} | {name: Var(name) for name in dynamic}
    drafts = Drafts(program)
    try:
        signature = Signature(drafts, definition, given)
        signature.match_shapes({})
        signature.require_all()
        inputs, outputs, scalars, drafted = _expand(drafts, definition, signature)
    except Mismatch as error:
        raise ArgumentError(error.message, hint=error.hint) from None
    lengths = dict.fromkeys(length for tensor in inputs + outputs for length in tensor.shape if length.free)
    givens = Givens(frozenset(dynamic), tuple(at_most(0, n) for n in lengths if not isinstance(n, Var)), drafts.stored)
    drafted = [settle_patch(drafts, patch) for patch in drafted]
    stored = {t.name: t.shape for t in outputs} | {k: v for patch in drafted for k, v in stored_shapes(patch).items()}
    stored |= dict.fromkeys(drafts.assertions, ())
    settle_weak_stages(drafts, stored)
    inline_into_assertions(drafts, [tensor.name for tensor in inputs], definition.updates)
    regions = Regions(drafts, {t.name: t.shape for t in inputs}, stored, givens)
    stages, limits = narrow_sums(inline_tables(regions.stages(), drafts.tables), givens)
    loops = [loop for stage in stages for loop in stage.axes + (stage.reduction.hull if stage.reduction else ())]
    _check_launchable([*lengths, *(end for loop in loops for end in (loop.lo, loop.hi) if end.free)])
    extents = [*lengths, *(givens.ranges.simplify(axis.hi - axis.lo) for stage in stages for axis in stage.axes)]
    limits += [*launch_limits(regions.assumed), *regions.limits, *_extent_limits(extents, givens)]
    used = {stage.name for stage in stages} | drafts.tables
    assertions = tuple(_assertion(x, drafts.assertions[x.name]) for x in stages if x.name in drafts.assertions)
    stages, shared = share_reductions([stage for stage in stages if stage.name not in drafts.assertions])
    steady = [tensor for tensor in inputs if tensor.name not in definition.updates.values()]
    patches, stages = finished_patches(drafted, stages, steady)
    if drafts.recurrent:
        stages = ordered(stages, stored)
    values = {name: signature.scope[name] for name in names}
    constants = {name: value.expr for name, value in values.items() if isinstance(value, Value)}
    return Algorithm(
        definition.name,
        inputs,
        outputs,
        stages,
        scalars,
        dynamic,
        tuple((name, int(value.value)) for name, value in constants.items() if isinstance(value, Const)),
        tuple((name, value) for name, value in values.items() if isinstance(value, DType)),
        tuple(draft.name for draft in drafts.stages if draft.name not in used),
        shared,
        _tightest(limits),
        patches=patches,
        assertions=assertions,
        written=tuple(
            Written(d.name, d.axes, d.dtype, d.body, d.reduction, d.rounded, drafts.shapes.get(d.name))
            for d in drafts.stages
        ),
    )


def _assertion(stage: Stage, message: str) -> Assertion:
    assert stage.reduction is not None
    condition = select(stage.reduction.where, stage.body, TRUE)
    return Assertion(stage.name, stage.reduction.ranges, condition, message)


def _extent_limits(extents: Iterable[Expr], givens: Givens) -> Iterator[SizeLimit]:
    """Yields limits under which each extent that is computed from dynamic sizes fits 32 bits, as the sizes do."""
    wrapping = Wrapping(givens.sizes, {})
    for extent in dict.fromkeys(extents):
        if extent.free and givens.ranges.bounds(extent)[1] > MAX_DYNAMIC_SIZE:
            terms = dict(wrapping.magnitude(extent).above.terms)
            room = LONGEST_AXIS_IN_32_BITS - terms.pop((), 0)
            yield from (SizeLimit(sizes, room // len(terms) // factor) for sizes, factor in terms.items())


def _tightest(limits: Iterable[SizeLimit]) -> tuple[SizeLimit, ...]:
    found: dict[tuple[str, ...], SizeLimit] = {}
    for limit in sorted(limits, key=lambda limit: -limit.most):
        found[limit.sizes] = replace(limit, least=max(limit.least, found.get(limit.sizes, limit).least))
    return tuple(found.values())


def _check_launchable(extents: Iterable[Expr]) -> None:
    """Refuses extents that a launch could not compute from the dynamic sizes, by index arithmetic alone."""
    for extent in dict.fromkeys(extents):
        if any(map(is_wrapped, nodes(extent))):
            raise _not_dynamic(extent, "for some sizes it overflows")
        try:
            evaluate(extent, dict.fromkeys(extent.free, 1))
        except ValueError:
            raise _not_dynamic(extent, "dynamic sizes may be combined with + - * // % min max") from None


def _not_dynamic(extent: Expr, hint: str) -> ArgumentError:
    sizes = ", ".join(sorted(extent.free))
    return ArgumentError(f"{sizes} cannot be dynamic, because of the extent {print_expr(extent)}", hint=hint)


def dynamic_sizes(definition: Definition, dynamic: Iterable[str]) -> tuple[str, ...]:
    """Checks the names of the dynamic sizes, and returns them in the order of the signature."""
    names: Collection[str] = [dynamic] if isinstance(dynamic, str) else list(dynamic)
    for name in names:
        if name not in definition.sizes:
            message = f"{name} is not a size of {definition.name}, so it cannot be dynamic"
            raise ArgumentError(message, hint=suggest(str(name), definition.sizes))
    return tuple(size for size in definition.sizes if size in names)


def _expand(
    drafts: Drafts, definition: Definition, signature: Signature
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], tuple[Var, ...], list[PatchDraft]]:
    """Fills the drafts with a def's stages. Returns its inputs, outputs, scalars and patches."""
    inputs, outputs = (
        tuple(Tensor(param.name.text, signature.dtype(param), signature.shape(param)) for param in params)
        for params in (definition.inputs, definition.outputs)
    )
    scalars = tuple(Var(param.name.text, signature.dtype(param).carrier) for param in definition.scalars)
    for param in definition.params:
        if param.default and param.is_const:
            Elaborator(drafts).integer(param.default, signature.scope, f"the default of {param.name.text}")
        elif param.default:
            value = Elaborator(drafts).value(param.default, signature.scope)
            scalar_argument(value, signature.dtype(param), param, param.default)
    names = {target.text: target.text for statement in definition.statements for target in statement.targets}
    drafts.stored.update(tensor.name for tensor in inputs)
    drafts.scalars.update(scalar.name for scalar in scalars)
    drafts.variables.update(drafts.scalars, *(v.expr.free for v in signature.scope.values() if isinstance(v, Value)))
    drafts.reserve([*names, *signature.scope, *(param.name.text for param in definition.params)])
    scope = {
        **signature.scope,
        **{
            tensor.name: TensorSymbol(tensor.name, tensor.dtype, declared(tensor.name, tensor.shape), is_input=True)
            for tensor in inputs
        },
        **{scalar.name: weakened(scalar) for scalar in scalars},
    }
    expansion = Expansion(drafts, definition, scope, {t.name: (t.dtype, t.shape) for t in outputs}, names)
    expansion.run()
    return inputs, outputs, scalars, expansion.patches


def check(program: Program) -> None:
    """Raises the first error that is there for all sizes and types. Names were checked by the parser."""
    operations = 0
    for definition in program.definitions:
        errors = []
        for types in islice(product((F32, I32), repeat=len(definition.type_variables)), _MAX_TYPINGS):
            try:
                operations += _check(program, definition, dict(zip(definition.type_variables, types, strict=True)))
                break
            except ProgramError as error:
                errors.append(error)
        else:
            raise max(errors, key=lambda error: (error.span.line, error.span.column) if error.span else (0, 0))
        if operations > MAX_FILE_OPERATIONS:
            message = f"with its calls expanded, the file has more than the limit of {MAX_FILE_OPERATIONS:,} operations"
            raise ProgramError(message, definition.span, "put some of its kernels in another file")


def _check(program: Program, definition: Definition, types: Mapping[str, DType]) -> int:
    """Checks a def for these types and unknown sizes. Returns the number of its operations."""
    integers = (*definition.sizes, *(param.name.text for param in definition.consts))
    drafts = Drafts(program, sizes_known=not integers, types_known=not types)
    signature = Signature(drafts, definition, {**types, **{name: Var(name) for name in integers}})
    try:
        _expand(drafts, definition, signature)
    except Mismatch as error:
        raise ProgramError(error.message, definition.span, error.hint) from None
    if not integers and not types:
        specialize(program, definition, {})
    _check_own_elements(drafts)
    _check_gathers(drafts, {param.name.text for param in definition.inputs})
    return drafts.operations


def _check_own_elements(drafts: Drafts) -> None:
    """Refuses a stage whose every element reads that very element."""
    for draft in (draft for draft in drafts.stages if draft.name in drafts.recurrent):
        own = Read(draft.name, tuple(map(Var, draft.axes)), draft.dtype)
        if any(x.read is own and not x.conditions for x in conditional_reads(draft.body, draft.reduction)):
            old = updated_by(draft.name)
            hint = f"the old value is {old}" if old else "a recurrence reads other elements, as in pad(S[t - 1], 0)"
            raise ProgramError(f"{print_expr(own)} needs itself", draft.places.get(own, draft.span), hint)


def _check_gathers(drafts: Drafts, inputs: Collection[str]) -> None:
    """Refuses an output that reads at a signed integer from an input, with no guard and no test of that input."""
    endless = drafts.endless_maps()
    for draft in drafts.stages:
        if not draft.rounded or (draft.reduction and draft.reduction.where is not TRUE):
            continue
        for access in conditional_reads(draft.body, draft.reduction):
            if access.guard or access.read.tensor in endless:
                continue
            for subscript in access.read.args:
                data = subscript.args[0] if isinstance(subscript, Op) and subscript.name == "promote" else subscript
                is_tested = any(data.tensors & drafts.looked_through(test).tensors for test in access.conditions)
                is_input = isinstance(data, Read) and data.tensor in inputs
                if is_input and data.dtype.kind == "int" and not is_tested:
                    raise unguarded_gather(draft, access.read, subscript)
