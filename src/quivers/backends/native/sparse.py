"""Call the kernels of the sparse Cholesky factorisation from native code, in place where the layouts allow."""

from __future__ import annotations

from quivers.backends.native.buffers import Buffer, MemoryLayout
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import INT
from quivers.ir import Axis, Node
from quivers.ir.sparse import vector_axes, work_size


def emit_sparse(emitter: Emitter, node: Node) -> None:
    from quivers.backends.sparse.kernels import addresses  # numba is slow to import, and few programs need it

    b, (*axes, along), (kernel, blas) = emitter.b, vector_axes(node.op, node.attr), addresses(node.op)
    structure, *operands = (_vector(emitter, arg, axis) for arg, axis in zip(node.args, axes, strict=True))
    kept = emitter.buffer(node)
    result = kept if _is_vector(kept, along) else emitter.allocate(MemoryLayout((along,)))
    _, work = emitter.scratch.reserve(work_size(node.op, node.attr.shape))
    arguments = [b.cast("ptrtoint", each, INT) for each in (structure.pointer, work)]
    arguments += [b.constant(blas, INT), *(b.cast("ptrtoint", each.pointer, INT) for each in (result, *operands))]
    b.emit(f"call i64 inttoptr (i64 {kernel} to ptr)({', '.join(map(str, arguments))})", INT)
    if result is not kept:
        with emitter.each([along]):
            kept.store(result.load(emitter.at), emitter.at)


def _is_vector(buffer: Buffer, axis: Axis) -> bool:
    return buffer.layout.axes == (axis,) and buffer.layout.blocked in (None, axis)


def _vector(emitter: Emitter, node: Node, axis: Axis) -> Buffer:
    """The node's values for the current member of the batch, end to end."""
    if _is_vector(kept := emitter.buffer(node), axis):
        return kept
    copy = emitter.allocate(MemoryLayout((axis,)))
    with emitter.each([axis]):
        copy.store(emitter.read(node), emitter.at)
    return copy
