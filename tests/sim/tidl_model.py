"""TIDL's formulas for a whole network, in unbounded integers and fractions. It imports no qopt.

It is told which layers are on path B and which tensors have a zero point.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from onnx import helper


def up(value):
    return math.floor(value + Fraction(1, 2))


def away(value):
    return up(value) if value >= 0 else -up(-value)


def f32(value):
    return Fraction(float(np.float32(float(value))))


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(a).astype(object) for a in arrays))


def ends(bits, signed):
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def rs(values, n):
    return each(lambda v, n: (2 * v + 2**n) // 2 ** (n + 1), values, n)


def best(ratio, limit, at_least=False):
    found = []
    for m in range(1, 256):
        n = min(max(round(math.log2(m / ratio)), 0), limit)
        if Fraction(m, 2**n) >= ratio or not at_least:
            found.append((abs(ratio - Fraction(m, 2**n)), m, n))
    return min(found)[1:]


def fit(ratio):
    n = max(n for n in range(41) if ratio * 2**n <= 255)
    return away(ratio * 2**n), n


def windows(x, size, stride, pad, fill):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill).astype(object)
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[
        :, :, ::stride, ::stride
    ]


class Tensor(NamedTuple):
    codes: np.ndarray
    s: Fraction
    z: int
    bits: int
    signed: bool


class Model:
    def __init__(self, q, on_b, asymmetric, useful=()):
        self.q, self.on_b, self.asymmetric, self.useful = q, on_b, asymmetric, dict(useful)
        self.goes_as_float = any(np.dtype(c[0]).itemsize == 2 for c in q.codings.values())

    def run(self, x):
        self.start("x", "Input", (-math.inf, math.inf))
        s, z = self.scale()
        self.tensors = {"x": self.result(np.rint(x / np.float32(1 / float(s))).astype(int), s, z)}
        nodes = list(self.q.source.graph.node)
        for node, after in zip(nodes, [*nodes[1:], None], strict=True):
            if node.op_type in ("Relu", "Clip"):
                continue
            clamp = {"Relu": (0, math.inf), "Clip": (0, 6)}.get(after and after.op_type)
            self.start(
                (after if clamp else node).output[0], node.op_type, clamp or (-math.inf, math.inf)
            )
            self.given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            inputs = [self.tensors.get(name, name) for name in node.input]
            self.tensors[self.name] = getattr(self, node.op_type)(*inputs)
        return self.tensors

    def start(self, name, op, clamp):
        dtype, scale, zero = self.q.codings[name]
        info, useful = np.iinfo(dtype), self.useful.get(name, math.inf)
        stated = [(end - zero) * float(np.float32(scale)) for end in (info.min, info.max)]
        self.low, self.high = (
            f32(np.clip(np.clip(end, *clamp), -useful, useful)) for end in stated
        )
        self.name, self.op, self.bits, self.clipped = name, op, info.bits, clamp[1] < math.inf
        self.signed, self.b = self.low < 0 or op in ("Gemm", "MatMul"), name in self.on_b
        hidden = stated[0] == 0 and clamp[0] < 0 and op in ("Conv", "Gemm", "MatMul", "Add", "Mul")
        self.clamp = stated if hidden else clamp

    def scale(self):
        lowest, highest = ends(self.bits, self.signed)
        if self.name not in self.asymmetric:
            return f32(highest / max(-self.low, self.high)), 0
        s = f32((2**self.bits - 1) / (self.high - self.low))
        return s, min(max(away(highest - s * self.high), lowest), highest)

    def shift(self, s_acc, headroom=1):
        peak = f32(max(-self.low, self.high) * s_acc * (1 if self.clipped else headroom))
        if self.signed and peak in [2**k for k in range(64)]:
            peak -= 1
        n = next(n for n in range(64) if peak <= 2 ** (self.bits - self.signed + n))
        return n, s_acc / 2**n

    def result(self, codes, s, z=0):
        lowest, highest = ends(self.bits, self.signed)
        low, high = (np.clip(np.rint(end * float(s)) + z, lowest, highest) for end in self.clamp)
        return Tensor(
            np.clip(codes, int(low), int(high)).astype(object), s, z, self.bits, self.signed
        )

    def real(self, name):
        codes, scale, _ = self.q.constants[name]
        scale = scale.reshape(-1, *[1] * (codes.ndim - 1))
        turned = self.op == "Gemm" and codes.ndim == 2 and not self.given.get("transB")
        return each(Fraction, (codes.T if turned else codes).astype(np.float32) * scale)

    def Conv(self, x, w, b):
        def multiply(weights):
            pad, stride = self.given.get("pads", [0])[0], self.given.get("strides", [1])[0]
            taps = windows(x.codes, weights.shape[2], stride, pad, x.z)
            if "group" in self.given:
                return (taps * weights[None, :, :, None]).sum(axis=(4, 5)).transpose(0, 2, 3, 1)
            return np.tensordot(taps, weights, axes=([1, 4, 5], [1, 2, 3]))

        y = self.product(x, self.real(w), self.real(b), multiply)
        return y._replace(codes=y.codes.transpose(0, 3, 1, 2))

    def Gemm(self, x, w, b):
        return self.product(x, self.real(w), self.real(b), lambda weights: x.codes @ weights.T)

    def product(self, x, w, bias, multiply):
        b = max(x.bits, self.bits)

        def rounded(values):
            return np.clip(each(away, values), *ends(b, True))

        if self.b:
            (sy, zy), rows = self.scale(), []
            for row, offset in zip(w, bias, strict=True):
                sw = 2 * f32((2 ** (b - 1) - 1) / np.abs(row).max())
                whole = math.inf
                while abs(whole) >= 2 ** (30 if b == 8 else 53):
                    sw /= 2
                    codes = rounded(row * sw)
                    whole = away(offset * x.s * sw + zy * x.s * sw / sy - x.z * codes.sum())
                m, n = best(sy / (x.s * sw), 40 if b == 8 else 64, self.op == "Gemm")
                exact = sy * 2**n / (x.s * m)
                if self.goes_as_float and 0.001 < abs(sw / exact - 1) < 0.02:
                    sw = f32(exact)
                    codes = rounded(row * sw)
                    whole = away(offset * x.s * sw + zy * x.s * sw / sy - x.z * codes.sum())
                rows.append((codes, whole, m, n))
            codes, whole, m, n = (np.array(column, object) for column in zip(*rows, strict=True))
            return self.result(rs((multiply(codes) + whole) * m, n), sy, zy)

        sw, peak = f32(2 ** (b - 1) / np.abs(w).max()), np.abs(bias).max()
        if self.op == "Conv":
            sw = min(sw, f32(2 ** (2 * b - 1 - x.signed) / (peak * x.s)))
        n, sy = self.shift(f32(x.s * sw), 1 if self.op == "Conv" else Fraction(5, 4))
        if self.clipped:
            sy = f32(2 ** (self.bits - self.signed) / self.high)
            n = max(n for n in range(64) if 2**n <= x.s * sw / sy)
            sw = f32(sy * 2**n / x.s)
        whole = each(away, bias * x.s * sw)
        if self.op == "Conv":
            sb = f32(2 ** (b - 1) / peak)
            qb, f, limit = rounded(bias * sb), f32(f32(x.s * sw) / sb), (2**b - 1) // (1 + x.signed)
            if f <= 1:
                whole = each(math.trunc, qb * f)
            elif f <= limit:
                whole = qb * math.trunc(f)
            else:
                whole = limit * rounded(each(math.trunc, qb * f / limit))
        sums = multiply(rounded(w * sw)) + whole
        if b > self.bits:
            return self.result(np.clip(rs(sums, n - 8), *ends(16, self.signed)) // 256, sy)
        return self.result(rs(sums, n), sy)

    def MatMul(self, a, b):
        n, sy = self.shift(f32(a.s * b.s), Fraction(5, 4))
        return self.result(rs(a.codes @ b.codes, n), sy)

    def Add(self, *inputs):
        b = max(self.bits, *(x.bits for x in inputs))
        if not self.b:
            n, sy = self.shift(min(x.s for x in inputs) * 2 ** (b - 2))
            return self.result(
                rs(sum(math.trunc(sy * 2**n / x.s) * x.codes for x in inputs), n), sy
            )
        sy, zy = self.scale()
        m, n = fit(max(sy / x.s for x in inputs) / 2 ** (b - 2))
        c = Fraction(m, 2**n)
        total = sum(away(min(sy / x.s / c, 2 ** (b - 1) - 1)) * x.codes for x in inputs)
        return self.result(
            rs((total + away((zy - sum(x.z * sy / x.s for x in inputs)) / c)) * m, n), sy, zy
        )

    def Mul(self, a, b):
        if not self.b:
            n, sy = self.shift(f32(a.s * b.s))
            return self.result(rs(a.codes * b.codes, n), sy)
        sy, zy = self.scale()
        m, n = best(sy / (a.s * b.s), 40)
        return self.result(
            rs(((a.codes - a.z) * (b.codes - b.z) + away(zy * a.s * b.s / sy)) * m, n), sy, zy
        )

    def Concat(self, *inputs):
        if not self.b:
            s_acc = min(x.s for x in inputs) * 2 ** (max(x.bits for x in inputs) - 1)
            n, sy = self.shift(s_acc)
            return self.result(
                np.hstack([rs(x.codes * math.trunc(s_acc / x.s), n) for x in inputs]), sy
            )
        (sy, zy), parts = self.scale(), []
        for x in inputs:
            m, n = best(sy / x.s, 40)
            parts.append(rs((x.codes + math.trunc(zy * x.s / sy - x.z)) * m, n))
        return self.result(np.hstack(parts), sy, zy)

    def Tanh(self, x):
        sy, zy = self.scale() if self.b else (self.shift(x.s * 2 ** (x.bits - 1))[1], 0)
        codes = each(lambda q: away(Fraction(math.tanh((q - x.z) / x.s)) * sy + zy), x.codes)
        return self.result(codes, sy, zy)

    def MaxPool(self, x):
        return x._replace(codes=windows(x.codes, 2, 2, 0, 0).max(axis=(4, 5)))

    def Flatten(self, x):
        return x._replace(codes=x.codes.reshape(len(x.codes), -1))

    def Resize(self, x, *_):
        codes = x.codes
        for axis in (2, 3):
            here = np.arange(2 * codes.shape[axis]) // 2
            near = np.clip(here + np.resize([-1, 1], len(here)), 0, codes.shape[axis] - 1)
            codes = 3 * codes.take(here, axis) + codes.take(near, axis)
        return x._replace(codes=codes // 16)

    def AveragePool(self, x):
        stride = self.given.get("strides", [1])[0]
        q = 8 if x.bits == 8 and stride == 2 else 12
        n, sy = self.shift(x.s * 2**q)
        inside = np.pad(
            np.ones((1, 1, x.codes.shape[2] + 1, x.codes.shape[3] + 1), int),
            [(0, 0), (0, 0), (0, 1), (0, 1)],
        )
        counts = windows(inside, 3, stride, 0, 0).sum(axis=(4, 5))
        return self.result(
            rs(windows(x.codes, 3, stride, 1, 0).sum(axis=(4, 5)) * (2**q // counts), n), sy
        )

    def GlobalAveragePool(self, x):
        n, sy = self.shift(x.s * 2**12, Fraction(5, 4))
        factor = away(Fraction(2**12, x.codes[0, 0].size))
        return self.result(rs(x.codes.sum(axis=(2, 3), keepdims=True) * factor, n), sy)

    def Softmax(self, x):
        sy = self.scale()[0] if self.b else 256 if x.bits == 8 else 254 * x.codes.shape[-1]
        rows = []
        for row in x.codes:
            e = each(lambda d: away((2**x.bits - 1) * Fraction(math.exp(d / x.s))), row - row.max())
            m, n = fit(Fraction(sy) / e.sum())
            rows.append(rs(e * m, n))
        return self.result(np.array(rows), sy)
