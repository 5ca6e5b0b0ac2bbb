"""Rewrites a saved package so that it writes its cache wrongly, as devices were reported to."""

from bundle_edits import model_spec

from mlprogram.reader.mlpackage import proto

FAULTS = ("lost", "at position 0", "one row early", "all else erased")


def break_cache(package, function, fault, state_rank):
    """Only the function's last write to a cache is broken, which changes its outputs least."""
    with model_spec(package) as spec:
        program = spec.mlProgram.functions[function]
        ops = program.block_specializations[program.opset].operations
        made = {out.name: (index, out) for index, op in enumerate(ops) for out in op.outputs}
        writes = (op for op in reversed(ops) if op.type == "write_state")
        write = next(op for op in writes if ops[made[_read(op, "data")][0]].type == "slice_update")
        index = made[_read(write, "data")][0]
        update, added = ops[index], []

        def add(type, like, x, y):
            op = proto.module("MIL").Operation(type=type)
            op.outputs.add(name=f"fault_{len(added)}").type.CopyFrom(made[like][1].type)
            op.inputs["x"].arguments.add(name=x)
            if isinstance(y, str):
                op.inputs["y"].arguments.add(name=y)
            else:
                value = op.inputs["y"].arguments.add().value
                value.type.CopyFrom(made[like][1].type)
                value.immediateValue.tensor.ints.values.extend(y)
            added.append(op)
            return op.outputs[0].name

        old, begin, end = (_read(update, key) for key in ("x", "begin", "end"))
        position = [int(axis == state_rank - 2) for axis in range(state_rank)]
        if fault == "lost":
            write.inputs["data"].arguments[0].name = old
        elif fault == "all else erased":
            update.inputs["x"].arguments[0].name = add("sub", old, old, old)
        else:
            shift = add("mul", begin, begin, position)
            if fault == "one row early":
                shift = add("minimum", begin, shift, position)
            update.inputs["begin"].arguments[0].name = add("sub", begin, begin, shift)
            update.inputs["end"].arguments[0].name = add("sub", begin, end, shift)
        for op in reversed(added):
            ops.insert(index, op)


def _read(op, key):
    return op.inputs[key].arguments[0].name
