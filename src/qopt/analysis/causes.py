"""Why a source of error is as large as it is. Whether it matters is for findings.py to say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qopt.analysis import cures
from qopt.analysis.cures import Cure
from qopt.analysis.measures import decibels, finite, spread
from qopt.analysis.sensitivity import Source
from qopt.analysis.stepper import passes_on
from qopt.analysis.survey import NEAR_ZERO_STEPS, Survey
from qopt.graph.core import Array, Value
from qopt.graph.cost import PRODUCTS, macs
from qopt.graph.metadata import read_metadata
from qopt.sim.constants import Quantized
from qopt.sim.network import QUANTIZE, Layer, Tensor

# A ratio of ranges that costs three bits. Other data than the calibration's explain up to about 4.
WASTEFUL = 8
_MIXED = 32
_OUTLYING = 5
_TAIL = 0.99
# The share of an input that calibration by percentile or by least error stays well below.
_MOST_OUTSIDE = 0.05
_LEAST_INPUT_SPAN = 0.25
_SATURATES_AT = {"Sigmoid": 8, "Tanh": 4, "HardSigmoid": 3}
_FIXED_RANGE = ("Sigmoid", "Softmax", "HardSigmoid", "Tanh")
# How far an error may exceed what rounding explains, before something else must have caused it.
_UNEXPLAINED_DB = 10
_WIDENED_MOST = 8


@dataclass(frozen=True)
class Cause:
    kind: str
    tensor: Tensor
    gross: bool  # a mistake, or a misfit with the chip; else the ordinary price of few bits
    message: str
    evidence: list[str]
    cure: Cure


def span(low: float, high: float) -> str:
    return f"{low + 0.0:.4g} to {high + 0.0:.4g}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.1e} times"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else "under 0.1%"


def stated_range(tensor: Tensor) -> tuple[float, float]:
    coding = tensor.coding
    assert coding is not None
    return coding.real(coding.lowest), coding.real(coding.highest)


class Causes:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._stepper = survey, survey.stepper
        self._network, self._figures = survey.stepper.network, survey.tensors
        self._name = survey.original.name
        self._recorded = read_metadata(self._network.graph.header)
        made = self._recorded.get("quantization")
        self._optimized = isinstance(made, dict) and made.get("effort") in ("fast", "best")

    def of(self, source: Source) -> Cause:
        tensor = source.tensor
        if source.weights:
            return self._cut_bias(tensor) or self._weights(tensor)
        tests = (
            *(self.wrong_data, self._too_narrow, self._misfit, self._mixed, self._too_wide),
            *(self._starved, self._near_zero, self._arithmetic, self._outliers),
        )
        found = (test(tensor) for test in tests if tensor.coding or test == self._misfit)
        return next(filter(None, found), None) or self._sensitive(tensor)

    # Ranges

    def _seen(self, tensor: Tensor) -> str:
        seen = self._figures[tensor].distribution
        return span(seen.low, seen.high)

    def _ranges(self, tensor: Tensor) -> str:
        quantized = span(*stated_range(tensor))
        return f"it is quantized for {quantized}, and its values run from {self._seen(tensor)}"

    def _levels(self, tensor: Tensor) -> str:
        figures = self._figures[tensor]
        return f"it uses {figures.levels:,} of its {figures.used.size:,} levels"

    def _slack(self, tensor: Tensor) -> float:
        low, high = stated_range(tensor)
        peak = self._figures[tensor].distribution.peak
        return max(-low, high) / peak if peak else 1.0

    def _first_with_coding(self, tensor: Tensor) -> Tensor:
        """A pool often has its input's scale, and one mistake is one finding."""
        while tensor.producer and len(reads := self._stepper.reads[tensor.producer]) == 1:
            if reads[0].coding != tensor.coding or tensor.producer.kind in PRODUCTS:
                break
            tensor = reads[0]
        return tensor

    def wrong_data(self, tensor: Tensor) -> Cause | None:
        """For the first codes that an input becomes."""
        source = tensor
        while (layer := source.producer) and (layer.kind == QUANTIZE or layer.moves):
            source = self._stepper.reads[layer][0]
            if source.coding:
                return None
        if source.producer is not None or tensor.coding is None:
            return None
        figures, (low, high) = self._figures[tensor], stated_range(tensor)
        outside = figures.clipped / figures.values
        used = (figures.distribution.high - figures.distribution.low) / (high - low)
        if outside > _MOST_OUTSIDE:
            what = f"{percent(outside)} of the data for {source.name!r} lie outside"
        elif 0 < used < _LEAST_INPUT_SPAN:
            what = f"The data for {source.name!r} fill {percent(used)} of"
        else:
            return None
        evidence = [self._ranges(tensor)]
        entry = self._recorded.get("preprocessing", {}).get(source.name)
        if isinstance(entry, dict) and entry.get("folded"):
            evidence.append("its preprocessing is folded in, so it takes pixels of 0 to 255")
        elif isinstance(entry, dict):
            evidence.append(
                f"it was calibrated with mean {entry.get('mean')}, std {entry.get('std')}"
            )
        cure = Cure(
            "Mean and scale were probably applied twice, or not at all: check --mean and --std, "
            "or how the arrays were made. If these data are right, quantize again with them."
        )
        message = f"{what} the range that it was calibrated for."
        return Cause("data_range", tensor, True, message, evidence, cure)

    def _too_narrow(self, tensor: Tensor) -> Cause | None:
        figures = self._figures[tensor]
        if not figures.clipped or figures.clipping.noise < figures.rounding.noise / 2:
            return None
        first = self._first_with_coding(tensor)
        if first is not tensor and (cause := self.wrong_data(first) or self._too_narrow(first)):
            return cause
        (low, high), seen = stated_range(tensor), figures.distribution
        gross = max(seen.high - high, low - seen.low) > 2 * (high - low)
        share = percent(figures.clipped / figures.values)
        message = f"The range of {self._name(tensor)!r} is too narrow: {share} of its values clip."
        cure = cures.requantize(
            "Calibrate again on data like these, keeping the extremes.", "--method", "minmax"
        )
        return Cause("range_too_narrow", tensor, gross, message, [self._ranges(tensor)], cure)

    def _too_wide(self, tensor: Tensor) -> Cause | None:
        if self._slack(tensor) < WASTEFUL:
            return None
        first = self._first_with_coding(tensor)
        if first is not tensor and (cause := self.wrong_data(first) or self._too_wide(first)):
            return cause
        assert tensor.producer is not None
        name, op = self._name(tensor), tensor.producer.ops[-1]
        cure = cures.requantize(
            "Calibrate again on data like these. One odd calibration input can set a min-max range."
        )
        gross = not (op in _FIXED_RANGE and 0.99 < stated_range(tensor)[1] < 1.01)
        if not gross:
            cure = cures.widen(f"A chip may fix the range of a {op}, so give it 16 bits.", name)
        message = f"The range of {name!r} is {times(self._slack(tensor))} as wide as its values."
        evidence = [self._ranges(tensor), self._levels(tensor)]
        return Cause("range_too_wide", tensor, gross, message, evidence, cure)

    def _outliers(self, tensor: Tensor) -> Cause | None:
        seen, name = self._figures[tensor].distribution, self._name(tensor)
        peaks, bulk = seen.channel_peaks, seen.magnitude(_TAIL)
        # With few values in each, channels differ by chance.
        many = self._figures[tensor].values >= 32 * len(peaks)
        if many and (ratio := spread(peaks) or 1) >= _OUTLYING:
            wide = np.argsort(-peaks)[: np.count_nonzero(peaks > seen.peak / 2)].tolist()
            shown = ", ".join(map(str, wide[:_WIDENED_MOST])) + ", ..." * (
                len(wide) > _WIDENED_MOST
            )
            message = (
                f"A few channels set the range of {name!r}: the widest is {times(ratio)} "
                "the median one."
            )
            evidence = [
                f"{len(wide)} of {len(peaks)} channels reach over half of its range: {shown}",
                self._ranges(tensor),
            ]
            cure = self._optimize(
                "qopt's default effort equalizes channels where it can; else give it 16 bits.", name
            )
            return Cause("outlier_channels", tensor, False, message, evidence, cure)
        if seen.peak < WASTEFUL * bulk:
            return None
        message = f"A few large values set the range of {name!r}."
        evidence = [f"{_TAIL:.0%} of its values lie within {bulk:.3g} of 0", self._ranges(tensor)]
        cure = self._optimize("Choose ranges by least error, as qopt's default effort does.", name)
        return Cause("range_too_wide", tensor, False, message, evidence, cure)

    def _optimize(self, text: str, name: str) -> Cure:
        if self._optimized:
            return cures.widen("Give it 16 bits.", name)
        return cures.requantize(text, "--effort", "fast")

    def _sensitive(self, tensor: Tensor) -> Cause:
        name = self._name(tensor)
        message = f"The outputs are very sensitive to {name!r}, though its range suits it."
        evidence = [self._ranges(tensor)] if tensor.coding else []
        return Cause(
            "sensitive", tensor, False, message, evidence, cures.widen("Give it 16 bits.", name)
        )

    # Operators

    def _operand(self, value: Value) -> tuple[str, float, float] | None:
        if value in self._network.constants:
            array = finite(self._network.constants.real(value))
            return ("a constant", float(array.min()), float(array.max())) if array.size else None
        tensor = self._network.tensors[value]
        if (figures := self._figures.get(tensor)) is None:
            return None
        return repr(self._name(tensor)), figures.distribution.low, figures.distribution.high

    def _joins(self, tensor: Tensor) -> Iterator[Layer]:
        """Its own layer, and any Concat whose scale it was given."""
        assert tensor.producer is not None
        yield tensor.producer
        pending = [tensor]
        while pending:
            for reader in filter(passes_on, pending.pop().readers):
                if reader.output.coding == tensor.coding:
                    pending += reader.outputs
                    yield reader

    def _mixed(self, tensor: Tensor) -> Cause | None:
        for layer in self._joins(tensor):
            if layer.kind not in ("Concat", "Add", "Sub", "Sum") or not layer.output.coding:
                continue
            if layer is not tensor.producer and self._slack(tensor) < WASTEFUL:
                return None
            if self._slack(layer.output) >= WASTEFUL:
                continue
            operands = filter(None, map(self._operand, layer.nodes[0].reads))
            by_peak = sorted((max(-low, high), name, low, high) for name, low, high in operands)
            by_peak = [entry for entry in by_peak if entry[0]]
            if layer.kind != "Concat" and by_peak and by_peak[0][1] == "a constant":
                continue  # a small offset, such as an epsilon, is not what is lost
            # A mask that merely saturates the result does not set its scale.
            reach = max(map(abs, stated_range(layer.output)))
            if by_peak and min(by_peak[-1][0], 2 * reach) >= _MIXED * by_peak[0][0]:
                return self._mixed_at(layer, by_peak[0], by_peak[-1])
        return None

    def _mixed_at(
        self,
        layer: Layer,
        small: tuple[float, str, float, float],
        large: tuple[float, str, float, float],
    ) -> Cause:
        tensor, name = layer.output, self._name(layer.output)
        assert tensor.coding is not None
        step = self._stepper.held[tensor].scale
        levels = round((small[3] - small[2]) / step) + 1
        message = (
            f"The {layer.kind} {name!r} puts very different ranges on one scale, which leaves "
            f"{small[1]} {levels} level{'s' * (levels != 1)}."
        )
        evidence = [
            f"{small[1]} runs from {span(*small[2:])}, and {large[1]} from {span(*large[2:])}",
            f"one step of the result is {step:.3g}",
        ]
        cure = cures.widen("Give it 16 bits, or keep its inputs apart as separate tensors.", name)
        if -large[2] > 100 and any(reader.kind == "Softmax" for reader in tensor.readers):
            cure = cures.enable("Bring the attention mask nearer to 0.", "soften_mask")
        return Cause("mixed_ranges", tensor, True, message, evidence, cure)

    def _starved(self, tensor: Tensor) -> Cause | None:
        """The source is the function's coarse input; on TIDL's path A it is its result too."""
        assert tensor.producer is not None
        alone = tensor.readers if len(tensor.readers) == 1 else []
        few_levels = self._figures[tensor].levels < self._figures[tensor].used.size // 4
        for layer in [*alone, *[tensor.producer] * few_levels]:
            (op, *more), x, y = layer.ops, self._stepper.reads[layer][0], layer.output
            if more or op not in _SATURATES_AT or not x.coding or y not in self._figures:
                continue
            (low, high), useful = self._stepper.span(x), _SATURATES_AT[op]
            if max(-low, high) < WASTEFUL / 2 * useful:
                continue
            message = f"The wide input of the {op} {self._name(y)!r} starves its output."
            evidence = [
                f"its input {self._name(x)!r} runs from {self._seen(x)} in steps of "
                f"{self._stepper.held[x].scale:.3g}, and only {span(-useful, useful)} matters",
                *([self._levels(y)] if y.coding else []),
            ]
            cure = cures.widen("Give its input 16 bits.", self._name(x))
            if op == "Sigmoid":
                text = f"Clamp its input, or give {self._name(x)!r} 16 bits."
                cure = cures.enable(text, "clamp_before_sigmoid")
            return Cause("starved_sigmoid", y, True, message, evidence, cure)
        return None

    def _near_zero(self, tensor: Tensor) -> Cause | None:
        """The source is the coarse divisor, or the result, whose peaks set its range."""
        assert tensor.producer is not None
        for layer in [*tensor.readers, tensor.producer]:
            for op, x in self._singular_inputs(layer):
                figures = self._figures.get(x)
                if not figures or not figures.near_zero or tensor not in (x, layer.output):
                    continue
                name, share = self._name(layer.output), percent(figures.near_zero / figures.values)
                message = (
                    f"The {op} {name!r} is steepest near 0, where {self._name(x)!r} is coarse."
                )
                evidence = [
                    f"{share} of {self._name(x)!r} lies within {NEAR_ZERO_STEPS} steps of 0; "
                    f"a step is {self._stepper.held[x].scale:.3g}",
                    f"the result runs from {self._seen(layer.output)}",
                ]
                text = "Give both 16 bits, or keep the operand from 0 with a larger epsilon."
                cure = cures.widen(text, self._name(x), name)
                return Cause("near_zero", layer.output, True, message, evidence, cure)
        return None

    def _singular_inputs(self, layer: Layer) -> Iterator[tuple[str, Tensor]]:
        constants, tensors = self._network.constants, self._network.tensors
        for node in layer.nodes if layer.output in self._figures else ():
            x = node.reads[-1 if node.op == "Div" else 0]
            steep = node.op in ("Div", "Reciprocal", "Sqrt", "Log")
            if node.op == "Pow":
                power = node.reads[1]
                steep = power not in constants or bool(constants.real(power).min() < 1)
            if steep and x not in constants:
                # Inside a table, as in 1 / (x + epsilon), it is the table's input that is coarse.
                yield node.op, tensors[x] if x in layer.inputs else self._stepper.reads[layer][0]

    # The chip

    def _misfit(self, tensor: Tensor) -> Cause | None:
        layer, name = tensor.producer, self._name(tensor)
        assert layer is not None
        # Rounding alone is no misfit, whatever the profile notes.
        if tensor.coding and not self._beyond_rounding(tensor):
            return None
        if notes := [note for note in layer.notes if "bias" in note and "assumed" not in note]:
            return self._bias(tensor, notes)
        if (room := self._stepper.headroom.get(layer, 0)) >= 0:
            return None
        message = f"The sums of {name!r} overflow the chip's accumulator, and wrap round."
        evidence = [f"on these inputs they need {math.ceil(-room)} more bit{'s' * (room < -1)}"]
        cure = cures.widen("A 16-bit layer has a wider accumulator.", name)
        return Cause("accumulator_overflow", tensor, True, message, evidence, cure)

    def _beyond_rounding(self, tensor: Tensor) -> bool:
        figures, held = self._figures[tensor], self._stepper.held[tensor]
        factors = self._survey.original.factors.get(tensor, np.ones(1))
        step = held.scale * float(np.sqrt(np.mean(factors**-2.0)))
        explained = figures.values * step**2 / 12 + figures.clipping.noise
        return figures.rounding.noise > explained * 10 ** (_UNEXPLAINED_DB / 10)

    def _arithmetic(self, tensor: Tensor) -> Cause | None:
        assert tensor.producer is not None
        if not self._beyond_rounding(tensor):
            return None
        name = self._name(tensor)
        message = f"The chip's arithmetic for {name!r} loses far more than rounding explains."
        cure = cures.widen("Give it 16 bits, or quantize for this very chip.", name)
        return Cause("arithmetic", tensor, False, message, list(tensor.producer.notes), cure)

    def _bias(self, tensor: Tensor, evidence: list[str]) -> Cause:
        message = f"The bias of {self._name(tensor)!r} is too large beside its weights."
        cure = cures.requantize("qopt's quantizer coarsens such weights until the bias fits.")
        return Cause("bias_overflow", tensor, True, message, evidence, cure)

    def _constants(self, tensor: Tensor) -> list[Quantized]:
        """Those of its layer, and of the layers before it that the float model lacks."""
        found, quantized, pending, seen = [], self._network.constants.quantized, [tensor], set()
        while pending:
            if (layer := pending.pop().producer) and layer not in seen:
                seen.add(layer)
                found += [quantized[v] for n in layer.nodes for v in n.reads if v in quantized]
                pending += [
                    t for t in self._stepper.reads[layer] if t not in self._survey.original.names
                ]
        return found

    def _cut_bias(self, tensor: Tensor) -> Cause | None:
        for bias in (c for c in self._constants(tensor) if c.codes.dtype == np.int32):
            # Quantizers that clip in float32 stop a little short of the type's end.
            if cut := np.count_nonzero(np.abs(bias.codes.astype(np.int64)) >= 2**31 - 256):
                evidence = f"in {cut} of {bias.codes.size} channels it is stuck at the end of int32"
                return self._bias(tensor, [evidence])
        return None

    def _weights(self, tensor: Tensor) -> Cause:
        name, sqnr = self._name(tensor), self._figures[tensor].weights.sqnr
        constants = [c for c in self._constants(tensor) if c.codes.itemsize <= 2]
        kept = min(map(_rounding_sqnr, constants), default=math.inf)
        if sqnr < min(kept, self._expected_of_product(tensor)) - 2 * _UNEXPLAINED_DB:
            message = f"{name!r} differs between the models even when no tensor is rounded."
            evidence = [f"with the file's weights alone its SQNR is {sqnr:.1f} dB"]
            cure = Cure(
                "Check that QDQ was made from this very model, and with which approximations."
            )
            return Cause("models_differ", tensor, True, message, evidence, cure)
        weights = min(constants, key=_rounding_sqnr)
        assert tensor.producer is not None
        if (
            weights.scale.size == 1
            and (ratio := _filter_spread(tensor.producer, weights)) >= _OUTLYING
        ):
            message = (
                f"The weights of {name!r} share one scale, and the widest filter is "
                f"{times(ratio)} the median one."
            )
            text = (
                "qopt's default effort equalizes them, and scales each filter where the chip can."
            )
            return Cause("outlier_channels", tensor, False, message, [], self._optimize(text, name))
        message = f"Rounding the weights of {name!r} costs much."
        evidence = [f"the weights keep {kept:.1f} dB, and their result {sqnr:.1f} dB"]
        cure = cures.requantize("Round them to suit the data.", "--effort", "best")
        return Cause("coarse_weights", tensor, False, message, evidence, cure)

    def _expected_of_product(self, tensor: Tensor) -> float:
        """The SQNR of sums whose weights are each off by up to half a step."""
        layer = tensor.producer
        if layer is None or layer.kind not in PRODUCTS:
            return math.inf
        node, x = layer.nodes[0], self._figures.get(self._stepper.reads[layer][0])
        if x is None or (weights := self._network.constants.quantized.get(node.reads[1])) is None:
            return math.inf
        terms = macs(node) / math.prod(tensor.shape)
        noise = terms * x.distribution.power * _rounding_noise(weights)
        return decibels(noise / self._figures[tensor].distribution.power)

    def multipliers(self, most: int) -> Iterator[Cause]:
        """From the file alone: no arithmetic here imitates the failure."""
        for layer in self._stepper.layers:
            if layer.kind not in PRODUCTS or not (y := layer.output.coding):
                continue
            scales = [self._scale(value) for value in layer.nodes[0].reads[:2]]
            if (multiplier := math.prod(scales) / y.scale) > most:
                name = self._name(layer.output)
                message = (
                    f"The multiplier of {name!r} is {multiplier:,.0f}. Above {most} the chip gives "
                    "a constant result, with no error."
                )
                evidence = [
                    f"the scales are {scales[0]:.3g} x {scales[1]:.3g} / {y.scale:.3g}",
                    "the simulation does not imitate this, so its figures are too good",
                ]
                cure = cures.requantize("qopt's quantizer keeps the multiplier in bounds.")
                yield Cause("multiplier_too_large", layer.output, True, message, evidence, cure)

    def _scale(self, value: Value) -> float:
        if (constant := self._network.constants.quantized.get(value)) is not None:
            return float(constant.scale.max())
        coding = self._network.coding(value)
        return coding.scale if coding else 0.0


def _rounding_noise(constant: Quantized) -> float:
    return float(np.mean(np.square(constant.scale, dtype=np.float64))) / 12


def _rounding_sqnr(constant: Quantized) -> float:
    signal = float(np.mean(np.square(constant.real, dtype=np.float64)))
    return decibels(_rounding_noise(constant) / signal) if signal else 0.0


def _filter_spread(layer: Layer, weights: Quantized) -> float:
    if layer.kind not in PRODUCTS or weights.codes.ndim < 2:
        return 1.0
    first = layer.kind == "Conv" or layer.operands.get("transB")
    axis = 0 if first else 1 if layer.kind == "ConvTranspose" else -1
    steps: Array = np.abs(np.moveaxis(weights.codes - weights.zero_point, axis, 0))
    # A filter that rounds to nothing was narrower than half a step.
    return spread(np.maximum(steps.reshape(len(steps), -1).max(axis=1), 0.5)) or 1.0
