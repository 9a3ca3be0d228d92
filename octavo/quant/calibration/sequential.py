"""Running the quantized model (the student) beside the float model (the teacher), one group of layers at a time.

Error-compensating calibration and the refit of `recover` both use it: each group is quantized for the inputs that the
quantized layers before it produce.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor, fx

from octavo.quant.algorithms.error_compensation import ErrorCompensator
from octavo.quant.graph.specs import LinearGroup
from octavo.quant.lowering.levels import FakeQuantLevel
from octavo.quant.simulation.interpreter import Interpreter, NodeValues


class PairedActivations:
    """The live activations of each batch in both models, which start from the same `inputs`."""

    def __init__(self, inputs: Sequence[NodeValues]) -> None:
        self.student = list(inputs)
        self.teacher = list(inputs)

    def iter_groups(
        self, nodes: Sequence[fx.Node], groups: Sequence[LinearGroup], student: Interpreter, teacher: Interpreter
    ) -> Iterator[LinearGroup]:
        """Run `nodes`, and yield each of `groups` just before its first layer, so that its weights can be replaced."""
        start = 0
        for group in groups:
            end = len([node for node in nodes if node < group.linears[0].node])
            self.advance(nodes[start:end], student, teacher)
            yield group
            start = end
        self.advance(nodes[start:], student, teacher)

    def advance(self, nodes: Sequence[fx.Node], student: Interpreter, teacher: Interpreter) -> None:
        """Run `nodes` on every batch. Replaces the entries one by one, so that only one copy of each exists."""
        for index in range(len(self.student)):
            self.student[index] = student.run(nodes, self.student[index])
            self.teacher[index] = teacher.run(nodes, self.teacher[index])

    def observe_errors(self, group: LinearGroup, level: FakeQuantLevel, weight: Tensor) -> ErrorCompensator:
        """Accumulate the statistics of the `group` that was just yielded. `weight` is stacked and transformed."""
        compensator = ErrorCompensator(weight)
        residual = group.linears[0].residual if len(group.linears) == 1 else None
        for student, teacher in zip(self.student, self.teacher):
            x = level.prepare_input(group.name, student[group.input])
            input_error = level.transform_input(group.name, teacher[group.input]) - x
            # In a parallel block, the other summand may not have been computed yet.
            residual_error = teacher[residual] - student[residual] if residual in student else None
            compensator.update(x, input_error, residual_error)
        return compensator
