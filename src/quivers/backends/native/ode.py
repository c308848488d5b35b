"""Call the solver of differential equations from native code, with routines compiled from the system's graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from quivers.backends.native.buffers import Buffer, MemoryLayout
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import ALIGNMENT, FLOAT, INT, POINTER, LLVMValue
from quivers.backends.native.schedule import Schedule
from quivers.ir import Array, Axes, Axis, Node, const, count, graph, iota
from quivers.ir.forms import affine
from quivers.ir.functions import equal
from quivers.ir.nodes import fresh_name, variable
from quivers.ir.ode import ODE, ODE_ADJOINT, Ode, Operands, System, flat_position, operand_offsets, with_modes
from quivers.ir.simplify import simplify
from quivers.ir.tangents import tangents

# More sensitivities than this are found by a second solve, to spare memory.
_LONGEST_TAPE = 2**20


class _Routines:
    """What the solver asks of a system: `outputs` has each routine's results, and all read the same `inputs`.

    The columns of sensitivities are those of the initial state, if it moves, and then the `moving` parameters'.
    """

    def __init__(self, system: System, state_moves: bool, moving: Sequence[bool]) -> None:
        state, (derivative, switches) = system.state, with_modes(system)
        self.size, self.num_modes = count(state.axes), sum(count(each.mode.axes) for each in switches)
        self.state_columns = self.size * state_moves
        widths = (count(x.axes) * moves for x, moves in zip(system.parameters, moving, strict=True))
        *starts, self.columns = itertools.accumulate(widths, initial=self.state_columns)
        self.first_columns = [start if moves else -1 for start, moves in zip(starts, moving, strict=True)]

        # Axes of directions sort last, as they lie in memory.
        column, across = (Axis(2**31, "direction", 0, size).fresh() for size in (self.columns, self.size))
        sensitivities = variable(fresh_name("sensitivities"), (*state.axes, column))
        seeds = {state: sensitivities} | {
            x: equal(iota(column), first + flat_position(x.axes))
            for x, first in zip(system.parameters, self.first_columns, strict=True)
            if first >= 0
        }
        inputs = (*system.parameters, *(each.mode for each in switches), system.time, state, sensitivities)
        self.inputs = [Array(x, x.axes) for x in inputs]

        [derivative], levels = simplify([derivative]), [each.level for each in switches]
        self.levels_read_state = any(level.free & state.free for level in levels)
        self.levels_are_linear = not self.levels_read_state and all(affine(x, system.time.free) for x in levels)
        [jacobian] = tangents([derivative], {state: equal(iota(across), flat_position(state.axes))})
        self.outputs = {
            "derivative": [Array(derivative, state.axes)],
            "jacobian": [Array(jacobian, (*state.axes, across))],
        }
        if switches:
            nodes = [*(each.wanted for each in switches), *levels]
            self.outputs["switches"] = [Array(x, each.mode.axes) for x, each in zip(nodes, switches * 2, strict=True)]
        if self.columns:
            self.outputs["derivative"].append(Array(tangents([derivative], seeds)[0], sensitivities.axes))
        if switches and self.columns:
            speeds = tangents(levels, {system.time: const(1.0), state: derivative})
            self.outputs["shifts"] = [
                Array(-rate / speed, (*each.mode.axes, column))
                for rate, speed, each in zip(tangents(levels, seeds), speeds, switches, strict=True)
            ]


def emit_ode(emitter: Emitter, node: Node) -> None:
    attr, adjoint = ODE.of(node), _sharing_adjoint(emitter.schedule, node)
    rows = attr.rows(node.args)
    moving = (False,) * len(node.args) if adjoint is None else ODE_ADJOINT.of(adjoint).moving
    record = _SolverCall(emitter, attr, rows, node.args, moving).record(is_taped=adjoint is not None)
    if adjoint is not None:
        emitter.taped_solves[adjoint] = record
    _solve(emitter, record)
    _drain(emitter, _values(record, attr, rows), node)


def emit_ode_adjoint(emitter: Emitter, node: Node) -> None:
    b, (attr, rows, moving, result), (*operands, adjoint) = emitter.b, ODE_ADJOINT.of(node), node.args
    record = emitter.taped_solves.get(node) or _SolverCall(emitter, attr, rows, operands, moving).record(is_taped=False)
    _, gradients = emitter.scratch.take(MemoryLayout((result,)))
    with emitter.each([result]):
        gradients.store(b.constant(0.0), emitter.at)
    _fill(emitter, _values(record, attr, rows), adjoint)
    b.store(gradients.pointer, _field(record, "gradients"))
    b.store(b.constant(1, INT), _field(record, "is_adjoint"))
    _solve(emitter, record)
    _drain(emitter, gradients, node)


def _sharing_adjoint(schedule: Schedule, node: Node) -> Node | None:
    """A later adjoint of this solution that can read its sensitivities from a tape, so that one solve serves both."""
    attr = ODE.of(node)
    for other in schedule.nodes:
        if other.op != "ode_adjoint" or other.args[:-1] != node.args or ODE_ADJOINT.of(other).ode != attr:
            continue
        _, rows, moving, _ = ODE_ADJOINT.of(other)
        moves = Operands.of(moving)
        # The tape holds neither rates nor segments, and only the latest trip of a loop.
        if moves.times or _doses_move(attr, moving) or schedule.paths[node] or schedule.paths[other]:
            continue
        size = count(attr.state)
        columns = size + sum(itertools.compress(map(count, attr.parameters), moves.parameters))
        if count(rows) * size * columns <= _LONGEST_TAPE and node in graph.walk(other.args[-1:]):
            return other
    return None


def _doses_move(attr: Ode, moving: Sequence[bool]) -> bool:
    moves = Operands.of(moving)
    return attr.has_doses and (moves.amounts or moves.dose_times)


def _field(record: LLVMValue, name: str) -> LLVMValue:
    from quivers.backends.ode.steps import SOLVER  # numba is slow to import, and few programs need it

    return record.builder.offset(record, (SOLVER.names or ()).index(name))


def _values(record: LLVMValue, attr: Ode, rows: Axes) -> Buffer:
    """Where the solver puts the solution, or finds its adjoint."""
    return Buffer(record.builder.load(_field(record, "values"), kind=POINTER), MemoryLayout((*rows, *attr.state)))


def _solve(emitter: Emitter, record: LLVMValue) -> None:
    from quivers.backends.compilation import routine_address  # numba is slow to import, and few programs need it
    from quivers.backends.ode.solver import solve

    b = emitter.b
    failures = b.emit(
        f"call i64 inttoptr (i64 {routine_address(solve)} to ptr)({b.cast('ptrtoint', record, INT)})", INT
    )
    emitter.count_failures(b.cast("sitofp", failures, FLOAT))


def _fill(emitter: Emitter, buffer: Buffer, node: Node) -> None:
    with emitter.each(buffer.layout.axes):
        buffer.store(emitter.read(node), emitter.at)


def _drain(emitter: Emitter, buffer: Buffer, node: Node) -> None:
    with emitter.each(buffer.layout.axes):
        emitter.buffer(node).store(buffer.load(emitter.at), emitter.at)


class _SolverCall:
    """Fills in the solver's record. All its memory is the caller's scratch, so each thread has its own."""

    def __init__(self, emitter: Emitter, attr: Ode, rows: Axes, args: Sequence[Node], moving: Sequence[bool]) -> None:
        self.emitter, system, moves = emitter, attr.system, Operands.of(moving)
        doses_move = _doses_move(attr, moving)
        self.routines = routines = _Routines(system, moves.initial or moves.start or doses_move, moves.parameters)
        self.num_rows, self.num_doses = count(rows), count(attr.doses) * attr.has_doses
        self.num_segments = self.num_doses * doses_move
        self.fields: dict[str, LLVMValue | float] = {
            "size": routines.size,
            "columns": routines.columns,
            "state_columns": routines.state_columns,
            "num_modes": routines.num_modes,
            "levels_read_state": routines.levels_read_state,
            "levels_are_linear": routines.levels_are_linear,
            "num_groups": count(attr.groups),
            "num_rows": self.num_rows,
            "num_doses": self.num_doses,
            "num_parameters": len(system.parameters),
            "times_move": moves.times,
            "doses_move": doses_move,
            "rtol": system.rtol,
            "atol": system.atol,
            "max_steps": system.max_steps,
            "values": self.memory(self.num_rows * routines.size),
        }
        self._pass_operands(attr, rows, args)

    def memory(self, doubles: int) -> LLVMValue:
        return self.emitter.scratch.reserve(doubles)[1]

    def _pass_operands(self, attr: Ode, rows: Axes, args: Sequence[Node]) -> None:
        b, (*offsets, size) = self.emitter.b, operand_offsets(attr, rows)
        memory = self.memory(size)
        pointers = [b.offset(memory, offset) for offset in offsets]
        for arg, axes, pointer in zip(args, attr.operand_axes(rows).flat(), pointers, strict=True):
            _fill(self.emitter, Buffer(pointer, MemoryLayout(axes)), arg)
        named = {name: pointer for name, pointer in vars(Operands.of(pointers)).items() if name != "parameters"}
        table = zip(
            Operands.of(offsets).parameters, map(count, attr.parameters), self.routines.first_columns, strict=True
        )
        places = self.memory(3 * len(attr.parameters))
        for at, number in enumerate(itertools.chain(*table)):
            b.store(b.constant(number, INT), b.offset(places, at))
        self.fields |= {"operands": memory, "places": places, **named}

    def record(self, is_taped: bool) -> LLVMValue:
        # numba is slow to import, and few programs need it
        from quivers.backends.compilation import DOUBLE_BYTES
        from quivers.backends.ode.solver import memory_needed, vector_width
        from quivers.backends.ode.steps import SOLVER

        emitter, b, routines = self.emitter, self.emitter.b, self.routines
        size, columns, modes = routines.size, routines.columns, routines.num_modes
        needed = memory_needed(size, columns, modes, self.num_rows + self.num_doses, self.num_segments)
        fields = self.fields | {name: self.memory(doubles) for name, doubles in needed.items()}
        fields |= {"width": vector_width(size, columns)}
        if is_taped:
            fields["tape"] = self.memory(self.num_rows * needed["current"])

        # The vector comes last among the routines' inputs, and starts on a cache line.
        before = sum(count(array.axes) for array in routines.inputs[:-2])
        padding = -before % ALIGNMENT
        point = b.offset(self.memory(padding + before + needed["current"]), padding + before)
        for name, distance in {"inputs": before, "modes": modes + 1, "clock": 1, "point": 0}.items():
            fields[name] = b.offset(point, -distance)
        for name, outputs in routines.outputs.items():
            fields[name], fields[f"{name}_data"], fields[f"{name}_scratch"] = emitter.subroutine(
                outputs, routines.inputs
            )

        record = self.memory(SOLVER.itemsize // DOUBLE_BYTES)
        for at, name in enumerate(SOLVER.names or ()):
            value = fields.get(name, 0)
            kind = FLOAT if SOLVER[name].kind == "f" else INT
            b.store(value if isinstance(value, LLVMValue) else b.constant(value, kind), b.offset(record, at))
        return record
