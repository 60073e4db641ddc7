"""Causes in what an operator does with its inputs: mixing ranges, saturating, or dividing."""

from collections.abc import Iterator

from qopt.analysis import fixes
from qopt.analysis.causes.base import WASTEFUL, Cause, CauseFinder, percent, span, stated_range
from qopt.analysis.layer_runner import passes_on, told_apart, users
from qopt.analysis.survey import NEAR_ZERO_STEPS
from qopt.graph.arrays import finite
from qopt.graph.core import Value
from qopt.sim.network import Layer, Tensor, constant

_MIXED = 32


class Operators(CauseFinder):
    def _operand(self, value: Value) -> tuple[str, float, float] | None:
        if value.const is not None:
            array = finite(constant(value))
            return ("a constant", float(array.min()), float(array.max())) if array.size else None
        tensor = self._network.tensors[value]
        if (figures := self._figures.get(tensor)) is None:
            return None
        return repr(self._name(tensor)), figures.distribution.low, figures.distribution.high

    def _joins(self, tensor: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        """Its own layer, and any Concat whose scale it was given, each with its result."""
        if layer := self._runner.stages(tensor)[0].producer:
            yield layer, tensor
        pending = [tensor]
        while pending:
            for reader in filter(passes_on, pending.pop().readers):
                if reader.output.params == tensor.params:
                    pending += reader.outputs
                    yield reader, reader.output

    def mixed(self, tensor: Tensor) -> Cause | None:
        for layer, result in self._joins(tensor):
            if layer.kind not in ("Concat", "Add", "Sub", "Sum") or not result.params:
                continue
            if result is not tensor and self._slack(tensor) < WASTEFUL:
                return None
            if self._slack(result) >= WASTEFUL:
                continue
            operands = filter(None, map(self._operand, layer.nodes[0].reads))
            by_peak = sorted((max(-low, high), name, low, high) for name, low, high in operands)
            by_peak = [entry for entry in by_peak if entry[0]]
            if layer.kind != "Concat" and by_peak and by_peak[0][1] == "a constant":
                continue  # a small offset, such as an epsilon, is not what is lost
            # A mask that merely saturates the result does not set its scale.
            reach = max(map(abs, stated_range(result)))
            if by_peak and min(by_peak[-1][0], 2 * reach) >= _MIXED * by_peak[0][0]:
                return self._mixed_at(layer, result, by_peak[0], by_peak[-1])
        return None

    def _mixed_at(
        self,
        layer: Layer,
        tensor: Tensor,
        small: tuple[float, str, float, float],
        large: tuple[float, str, float, float],
    ) -> Cause:
        name, step = self._name(tensor), self._runner.held[tensor].scale
        levels = round((small[3] - small[2]) / step) + 1
        message = (
            f"The {layer.kind} {name!r} puts very different ranges on one scale, which leaves "
            f"{small[1]} {levels} level{'s' * (levels != 1)}."
        )
        evidence = [
            f"{small[1]} runs from {span(*small[2:])}, and {large[1]} from {span(*large[2:])}",
            f"one step of the result is {step:.3g}",
        ]
        fix = fixes.widen("Give it 16 bits, or keep its inputs apart as separate tensors.", name)
        if -large[2] > 100 and any(reader.kind == "Softmax" for reader in users(tensor)):
            fix = fixes.enable("Bring the attention mask nearer to 0.", "soften_mask")
        return Cause("mixed_ranges", tensor, True, message, evidence, fix)

    def starved(self, tensor: Tensor) -> Cause | None:
        """The source is the function's coarse input; on TIDL's path A it is its result too."""
        assert tensor.producer is not None
        alone = readers if len(readers := list(users(tensor))) == 1 else []
        few_levels = self._figures[tensor].levels < self._figures[tensor].used.size // 4
        for layer in [*alone, *[tensor.producer] * few_levels]:
            op, y, useful = layer.ops[0], layer.output, told_apart(layer)
            x = self._runner.coarsest(self._runner.reads[layer][0])
            if not x.params or y not in self._figures:
                continue
            if max(map(abs, self._runner.span(x))) < WASTEFUL / 2 * max(map(abs, useful)):
                continue
            message = f"The {op} {self._name(y)!r} gets too few levels from its input's range."
            evidence = [
                f"its input {self._name(x)!r} runs from {self._seen(x)} in steps of "
                f"{self._runner.held[x].scale:.3g}, and only {span(*useful)} matters",
                *([self._levels(y)] if y.params else []),
            ]
            fix = fixes.widen("Give its input 16 bits.", self._name(x))
            if op == "Sigmoid":
                fix = fixes.enable("Clamp the input of each Sigmoid.", "clamp_before_sigmoid")
            return Cause("starved_sigmoid", y, True, message, evidence, fix)
        return None

    def near_zero(self, tensor: Tensor) -> Cause | None:
        """The source is the coarse divisor, or the result, whose peaks set its range."""
        written = self._runner.stages(tensor)[0]
        for layer in filter(None, [*users(tensor), written.producer]):
            for op, x in self._singular_inputs(layer):
                figures = self._figures.get(x)
                if not figures or not figures.near_zero:
                    continue
                if x is not tensor and layer.output is not written:
                    continue
                name, share = self._name(layer.output), percent(figures.near_zero / figures.values)
                message = (
                    f"The {op} {name!r} is steepest near 0, where {self._name(x)!r} is coarse."
                )
                evidence = [
                    f"{share} of {self._name(x)!r} lies within {NEAR_ZERO_STEPS} steps of 0; "
                    f"a step is {self._runner.held[x].scale:.3g}",
                    f"the result runs from {self._seen(layer.output)}",
                ]
                text = "Give both 16 bits, or keep the operand from 0 with a larger epsilon."
                fix = fixes.widen(text, self._name(x), name)
                return Cause("near_zero", layer.output, True, message, evidence, fix)
        return None

    def _singular_inputs(self, layer: Layer) -> Iterator[tuple[str, Tensor]]:
        tensors = self._network.tensors
        for node in layer.nodes if layer.output in self._figures else ():
            x = node.reads[-1 if node.op == "Div" else 0]
            steep = node.op in ("Div", "Reciprocal", "Sqrt", "Log")
            if node.op == "Pow":
                power = node.reads[1]
                steep = power.const is None or bool(power.const.min() < 1)
            if steep and x.const is None and not layer.parts:
                # Inside a table, as in 1 / (x + epsilon), it is the table's input that is coarse.
                read = tensors[x] if x in layer.inputs else self._runner.reads[layer][0]
                yield node.op, self._runner.coarsest(read)
