"""The hazard checker against an independent oracle: reachability in an explicit happens-before graph."""

import random

from normkit.aclnn import KernelFault

S, V, MTE2, MTE3 = range(4)
BARRIERS = {"V": [V], "MTE2": [MTE2], "MTE3": [MTE3], "ALL": [S, V, MTE2, MTE3]}


def accesses(name, first, second=0, count=1):
    """A step's pipe, and the floats that it reads and writes."""

    def span(memory, start, length=count):
        return {(memory, index) for index in range(start, start + length)}

    return {
        "load": (MTE2, span("gm", second), span("ub", first, -(-count // 8) * 8)),
        "store": (MTE3, span("ub", second), span("gm", first)),
        "abs": (V, span("ub", second), span("ub", first)),
        "get": (S, span("ub", first), set()),
        "set": (S, set(), span("ub", first)),
    }[name]


def has_race(steps):
    """Each step is a node that comes after its predecessors have ended."""
    before = []
    gates = {pipe: [] for pipe in range(4)}  # the waits and barriers that hold up a pipe's later steps
    queued = {pipe: [] for pipe in range(4)}
    flags, touched = {}, []

    def add(pipe, predecessors):
        direct = {*predecessors, *gates[pipe], *gates[S]}
        before.append(direct.union(*(before[node] for node in direct)))
        queued[pipe].append(len(before) - 1)
        return len(before) - 1

    for name, *numbers in steps:
        if name == "raise":
            flags[tuple(numbers)] = add(numbers[0] // 4, queued[numbers[0] // 4])
        elif name == "wait":
            gates[numbers[0] % 4].append(add(numbers[0] % 4, [flags.pop(tuple(numbers))]))
        elif name in BARRIERS:
            pipes = BARRIERS[name]
            gates[pipes[0]].append(add(pipes[0], [node for pipe in pipes for node in queued[pipe]]))
        else:
            pipe, reads, writes = accesses(name, *numbers)
            node = add(pipe, [])
            for earlier, earlier_pipe, earlier_reads, earlier_writes in touched:
                collides = writes & (earlier_reads | earlier_writes) or reads & earlier_writes
                if collides and earlier not in before[node] and not pipe == earlier_pipe == S:
                    return True
            if name == "get":  # the scalar unit issues nothing more until it has the value
                gates[S].append(node)
            touched.append((node, pipe, reads, writes))
    return False


def draw_step(rng, raised):
    kind = rng.choice(["load", "store", "abs", "scalar", "barrier", *["flag"] * 6])
    block, other, count = 8 * rng.randrange(4), 8 * rng.randrange(4), rng.randint(1, 8)
    if kind == "flag":
        source, target = rng.sample(range(4), 2)
        flag = (
            rng.choice(raised) if raised and rng.random() < 0.6 else (4 * source + target, rng.randrange(2))
        )
        return ("wait" if flag in raised else "raise", *flag)
    return {
        "load": ("load", block, rng.randrange(24), count),
        "store": ("store", rng.randrange(24), other, count),
        "abs": ("abs", block, other, count),
        "scalar": (rng.choice(["get", "set"]), rng.randrange(32)),
        "barrier": (rng.choices(list(BARRIERS), [3, 3, 3, 1])[0],),
    }[kind]


def test_random_programs_fault_exactly_when_they_race(run_program):
    """Programs grow a step at a time. A step that races is tried and taken back, so they grow long."""
    verdicts = []
    for seed in range(30):
        rng, steps, raised = random.Random(seed), [], []
        while len(steps) < 70:
            step = draw_step(rng, raised)
            if step[0] in ("raise", "wait"):
                (raised.append if step[0] == "raise" else raised.remove)(step[1:])
            elif step[0] not in BARRIERS:
                try:
                    run_program([*steps, step, *(("wait", *flag) for flag in raised)])
                    report = ""
                except KernelFault as fault:
                    report = str(fault)
                verdicts.append(has_race([*steps, step]))
                assert ("hazard" in report) == bool(report) == verdicts[-1], (report, [*steps, step])
                if report:
                    continue
            steps.append(step)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
