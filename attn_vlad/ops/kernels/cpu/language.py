"""Symbolic numbers and control flow. Using them appends instructions to the function that is being compiled."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from llvmlite import binding, ir

INTEGER, FLOAT, POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


class Processor(NamedTuple):
    """What the code is made for."""

    name: str
    features: str
    lanes: int
    """The float32 values in one register."""
    registers: int
    multiplies_bfloat16: bool


def host() -> Processor:
    features = binding.get_host_cpu_features()
    lanes, registers = (16, 32) if features.get("avx512bw") else (8, 16)
    # Intel's processors with AMX have the instruction too, but are reported to run it slower than float32's.
    multiplies_bfloat16 = bool(features.get("avx512bf16")) and not features.get("amx-bf16")
    return Processor(binding.get_host_cpu_name(), features.flatten(), lanes, registers, multiplies_bfloat16)


PROCESSOR = host()


def builder() -> ir.IRBuilder:
    return _builder.get()


class Value:
    """An integer, a truth value, a float32, or a vector of float32."""

    def __init__(self, node: ir.Value) -> None:
        self.node = node

    def __add__(self, other: Any) -> "Value":
        return _arithmetic("add", "fadd", self, other)

    def __sub__(self, other: Any) -> "Value":
        return _arithmetic("sub", "fsub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return _arithmetic("sub", "fsub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return _arithmetic("mul", "fmul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> "Value":
        return Value(builder().fdiv(*_of_one_type(self, other)))

    def __rtruediv__(self, other: Any) -> "Value":
        return Value(builder().fdiv(*_of_one_type(other, self)))

    def __floordiv__(self, other: Any) -> "Value":
        return Value(builder().udiv(*_of_one_type(self, other)))

    def __rfloordiv__(self, other: Any) -> "Value":
        return Value(builder().udiv(*_of_one_type(other, self)))

    def __mod__(self, other: Any) -> "Value":
        return Value(builder().urem(*_of_one_type(self, other)))

    def __neg__(self) -> "Value":
        return -1 * self

    def __and__(self, other: "Value") -> "Value":
        return Value(builder().and_(self.node, other.node))

    def __lt__(self, other: Any) -> "Value":
        return _compare("<", self, other)

    def __gt__(self, other: Any) -> "Value":
        return _compare(">", self, other)

    def equals(self, other: Any) -> "Value":
        return _compare("==", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it compiles; use `when` or `where`")


Number = Value | int | float
type Count = Value | int


class Variable:
    """A value that changes as a loop runs."""

    def __init__(self, first: Value) -> None:
        self._type = first.node.type
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.node, self._slot)


def loop(start: Count, stop: Count, step: Count = 1) -> Iterator[Count]:
    """`range` for a kernel. The body of its `for` is compiled once."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
        yield start
        return
    code, counter = builder(), Variable(as_value(start))
    test, body, end = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    index = counter.value
    code.cbranch((index < stop).node, body, end)
    code.position_at_end(body)
    yield index
    counter.value = index + step
    code.branch(test)
    code.position_at_end(end)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """`if` for a kernel. Values that are made inside do not exist after it."""
    with builder().if_then(condition.node):
        yield


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    return Value(builder().select(condition.node, *_of_one_type(chosen, otherwise)))


def minimum(first: Value, second: Number) -> Value:
    return where(first > second, second, first)


def maximum(first: Value, second: Number) -> Value:
    return where(first < second, second, first)


def sqrt(value: Value) -> Value:
    kind = value.node.type
    name = f"llvm.sqrt.v{kind.count}f32" if isinstance(kind, ir.VectorType) else "llvm.sqrt.f32"
    return intrinsic(name, kind, [value.node])


def intrinsic(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> Value:
    module = builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
    return Value(builder().call(module.globals[name], arguments))


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Those `lanes` of two vectors, which are numbered as one."""
    numbers = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
    return Value(builder().shuffle_vector(first.node, second.node, numbers))


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes, combined into one number."""
    while (count := vector.node.type.count) > 1:
        vector = combine(shuffle(vector, vector, range(count // 2)), shuffle(vector, vector, range(count // 2, count)))
    return Value(builder().extract_element(vector.node, INTEGER(0)))


def as_type(number: Number, kind: ir.Type) -> ir.Value:
    """A Python number as a constant, and a scalar repeated in each lane of a vector."""
    if isinstance(number, Value):
        node = number.node
    else:
        node = ir.Constant(kind.element if isinstance(kind, ir.VectorType) else kind, number)
    if not isinstance(kind, ir.VectorType) or node.type == kind:
        return node
    lone = Value(builder().insert_element(ir.Constant(ir.VectorType(node.type, 1), None), node, INTEGER(0)))
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), kind.count), None)
    return builder().shuffle_vector(lone.node, lone.node, zeros)


def as_value(count: Count) -> Value:
    return Value(as_type(count, INTEGER))


def with_lanes_of(model: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, model.type.count) if isinstance(model.type, ir.VectorType) else element


def call(address: int, *arguments: Count, result: ir.Type = INTEGER) -> Value:
    """Run the C function at `address`, whose arguments are integers."""
    signature = ir.FunctionType(result, [INTEGER] * len(arguments))
    function = builder().inttoptr(INTEGER(address), signature.as_pointer())
    return Value(builder().call(function, [as_type(argument, INTEGER) for argument in arguments]))


class Function:
    """Machine code that takes `count` integers. It lasts as long as this object."""

    def __init__(self, body: Callable[..., None], count: int) -> None:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(INTEGER, [INTEGER] * count), "kernel")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)
        outer = _builder.set(ir.IRBuilder(start))
        try:
            body(*map(Value, function.args))
            builder().ret(INTEGER(0))
        finally:
            _builder.reset(outer)
        self.source = str(module)
        self._engine = binding.create_mcjit_compiler(*optimise(self.source, PROCESSOR))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(self.address)

    def run(self, *arguments: int) -> None:
        self._run(*arguments)


def optimise(source: str, processor: Processor) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """The kernels spell out their own vectors and registers, so LLVM's slow passes would add nothing."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.check_jit_execution()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(processor.name, processor.features, opt=2, jit=True)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module, machine


def _of_one_type(first: Number, second: Number) -> tuple[ir.Value, ir.Value]:
    kinds = [number.node.type for number in (first, second) if isinstance(number, Value)]
    kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])
    return as_type(first, kind), as_type(second, kind)


def _arithmetic(on_integers: str, on_floats: str, first: Any, second: Any) -> Any:
    if not isinstance(second, Number):
        return NotImplemented
    left, right = _of_one_type(first, second)
    if left.type == INTEGER:
        # Most indices hold such steps, and LLVM takes longer to remove them than we take to leave them out.
        if isinstance(second, int) and second == _NEUTRAL[on_integers]:
            return first
        return Value(getattr(builder(), on_integers)(left, right))
    # A product and a sum may become one instruction. Nothing else may change, so NaN still spreads.
    return Value(getattr(builder(), on_floats)(left, right, flags=["contract"]))


def _compare(relation: str, first: Number, second: Number) -> Value:
    left, right = _of_one_type(first, second)
    compare = builder().icmp_signed if left.type == INTEGER else builder().fcmp_ordered
    return Value(compare(relation, left, right))
