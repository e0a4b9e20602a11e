"""Random small quantized networks, in the styles of the exporters.

Scales are powers of two, so float sums are exact and any order of summation gives the same bits.
Batch norm has arbitrary statistics wherever only a quantizer reads it.
"""

import numpy as np
from onnx_models import make_model, node

QONNX = "qonnx.custom_op.general"


class Network:
    """Builds a graph node by node."""

    def __init__(self, seed=0):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, operator, *inputs, domain="", **attributes):
        """Append a node. An input that is not a name becomes a constant, by default of float32."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                is_typed = isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "f"
                self.constants[name := f"c{len(self.constants)}"] = (
                    value if is_typed else np.asarray(value, np.float32)
                )
                value = name
            names.append(value)
        output = f"v{len(self.nodes)}"
        self.nodes.append(node(operator, names, [output], domain=domain, **attributes))
        return output

    def quant(self, x, scale, bits, signed=0, narrow=0, zero_point=0, **attributes):
        attributes |= {"signed": signed, "narrow": narrow, "domain": QONNX}
        return self.add("Quant", x, scale, zero_point, bits, **attributes)

    def qdq(self, x, scale, zero_point):
        """An 8-bit quantizer, as ONNX Runtime writes it."""
        return self.add(
            "DequantizeLinear", self.add("QuantizeLinear", x, scale, zero_point), scale, zero_point
        )

    def split(self, x, sizes, axis):
        first = self.add("Split", x, np.int64(sizes), axis=axis)
        self.nodes[-1].output.extend(f"{first}.{index}" for index in range(1, len(sizes)))
        return list(self.nodes[-1].output)

    def serialize(self, inputs, outputs=None, opset=17):
        return make_model(self.nodes, inputs, outputs, self.constants, opset).SerializeToString()


class RandomNetwork(Network):
    def __init__(self, seed):
        super().__init__(seed)
        self.rank = self.pick(1, 2, 2, 2)
        self.channels = self.pick(1, 3, 8)
        self.size = self.pick(6, 7, 9)
        shape = (self.pick(1, 2), self.channels, *[self.size] * self.rank)
        self.input = (self.rng.integers(-24, 25, shape) / 8).astype(np.float32)

        x, self.outputs = self.activation("x"), []
        for _ in range(self.rng.integers(1, 5)):
            blocks = (
                self.residual,
                self.pooled,
                self.joined,
                self.gated,
                self.averaged,
                self.shuffled,
            )
            x = self.pick(self.plain, self.plain, *blocks)(x)
            if self.rng.random() < 0.15:
                self.outputs.append(x)
        self.outputs.append(self.classifier(x))

    def per_channel(self, values):
        return np.reshape(values, (-1, *[1] * self.rank))

    def activation(self, x):
        """One of the quantizers that files use, with whatever usually surrounds it."""
        scale, style = self.pick(0.25, 0.5, 1.0), self.rng.integers(12)
        if style == 0:
            return self.add("BipolarQuant", x, scale, domain=QONNX)
        if style == 1:
            return self.quant(self.add("Relu", x), scale, self.pick(1, 2, 2, 3, 4, 8))
        if style == 2:
            return self.quant(x, scale, self.pick(1, 2, 2, 4), signed=1, narrow=self.pick(0, 1))
        if style == 3:
            mode = self.pick("ROUND", "FLOOR", "CEIL", "HALF_UP", "DOWN")
            return self.quant(x, scale, 2, zero_point=self.pick(1, 1.5), rounding_mode=mode)
        if style == 4:
            zero_point = np.uint8(self.pick(0, 1))
            codes = self.add("QuantizeLinear", x, scale, zero_point)
            codes = self.add("Clip", codes, np.uint8(0), np.uint8(self.pick(3, 15)))
            return self.add("DequantizeLinear", codes, scale, zero_point)
        if style == 5:
            return self.quant(
                x, self.per_channel(2.0 ** -self.rng.integers(0, 2, self.channels)), 2
            )
        if style == 6:
            return self.bytes(x)
        if style == 7:
            return self.bytes(self.function(self.bytes(x)))
        if style == 8:
            codes = self.add("Round", self.add("Div", x, scale))
            codes = self.add("Where", self.add("Greater", codes, 3), 3, codes)
            codes = self.add("Where", self.add("GreaterOrEqual", codes, -2), codes, -2)
            return self.add("Mul", codes, scale)
        if style == 9:
            return self.add(
                "Where", self.add(self.pick("GreaterOrEqual", "Less"), x, 0), scale, -scale
            )
        rows = self.rng.integers(-6, 7, (self.pick(1, self.channels), self.pick(1, 3, 7))) / 2
        layout = "NCHW" if self.rank == 2 else "NCW"
        counts = self.add("MultiThreshold", x, rows, domain=QONNX, data_layout=layout)
        return self.add("Mul", self.add("Add", counts, self.pick(0, -1)), self.pick(scale, -scale))

    def bytes(self, x):
        zero_point = self.pick(np.uint8(0), np.uint8(131), np.int8(0), np.int8(-100))
        return self.qdq(x, self.pick(1 / 4, 1 / 16), zero_point)

    def function(self, x):
        """What a model has between two quantizers."""
        style = self.rng.integers(4)
        if style == 0:
            return self.add("Mul", x, self.bytes(self.add("Sigmoid", x)))
        if style == 1:
            return self.add("LeakyRelu", x, alpha=0.3)
        return self.add(self.pick("HardSwish", "Tanh", "Abs", "Relu"), x)

    def weights(self, shape):
        latent = self.rng.normal(size=shape)
        scale = 2.0 ** -self.rng.integers(2, 4, (shape[0], *[1] * (len(shape) - 1)))
        style = self.rng.integers(7)
        if style <= 1:
            return self.add("BipolarQuant", latent, scale, domain=QONNX)
        if style == 2:
            return self.quant(latent / 4, scale, 2, signed=1, narrow=self.pick(0, 1))
        if style == 3:
            return self.quant(latent / 4, scale / 4, self.pick(3, 4, 8), signed=1)
        if style == 4:
            codes, zero_points = (
                self.rng.integers(256, size=size, dtype=np.uint8) for size in (shape, shape[0])
            )
            return self.add("DequantizeLinear", codes, scale.ravel() / 32, zero_points, axis=0)
        if style == 5:
            return self.quant(latent / 4, scale / 64, 8, zero_point=101)
        return self.add("Identity", np.clip(latent.round(), -1, 1) / 4)

    def conv(self, x, keeps_shape=False):
        groups = self.pick(1, 1, 1, self.channels)
        filters = self.channels if keeps_shape else groups * self.pick(1, 2, 5)
        kernel, dilation = self.pick(1, 3), self.pick(1, 1, 2)
        reach = dilation * (kernel - 1)
        stride, pad = 1, reach // 2
        if not keeps_shape:
            stride, pad = self.pick(1, 1, 2), self.pick(pad, 0 if self.size > reach else pad)
        inputs = [x, self.weights((filters, self.channels // groups, *[kernel] * self.rank))]
        if self.rng.random() < 0.5:
            inputs.append(self.rng.integers(-4, 5, filters) / 4)
        self.channels, self.size = filters, (self.size + 2 * pad - reach - 1) // stride + 1
        geometry = {"strides": [stride] * self.rank, "dilations": [dilation] * self.rank}
        return self.add("Conv", *inputs, group=groups, pads=[pad] * 2 * self.rank, **geometry)

    def batch_norm(self, x, exact):
        count = self.channels
        scale = self.rng.choice([1, 1, 0.5, -1, 0], count)
        bias, mean = self.rng.integers(-4, 5, (2, count)) / 4
        variance = np.ones(count)
        if not exact:
            scale, variance = scale * self.rng.random(count), self.rng.uniform(0.1, 2, count)
        return self.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=0.0)

    def max_pool(self, x):
        self.size = self.size // 2 + 1
        window = {"kernel_shape": [2] * self.rank, "strides": [2] * self.rank}
        return self.add("MaxPool", x, pads=[1] * 2 * self.rank, **window)

    def plain(self, x):
        x = self.conv(x)
        return self.activation(self.batch_norm(x, exact=False) if self.pick(0, 1) else x)

    def pooled(self, x):
        if self.pick(0, 1):
            return self.max_pool(self.plain(x))
        return self.activation(self.batch_norm(self.max_pool(self.conv(x)), exact=False))

    def residual(self, x):
        body = self.batch_norm(self.conv(x, keeps_shape=True), exact=True)
        body = self.pick(body, body, self.activation(body))
        shortcut = self.pick(x, x, self.conv(x, keeps_shape=True))
        total = self.add("Add", *self.pick((body, shortcut), (shortcut, body)))
        return self.activation(self.batch_norm(total, exact=False) if self.pick(0, 1) else total)

    def joined(self, x):
        """Quantized values that meet with no quantizer after them."""
        other = self.activation(self.conv(x, keeps_shape=True))
        style = self.rng.integers(3)
        if style == 0:
            return self.add("Add", x, other)
        if style == 1:
            self.channels *= 2
            return self.add("Concat", x, other, axis=1)
        self.size += 1
        pads = np.int64([0, 0, *[1] * self.rank, 0, 0, *[0] * self.rank])
        return self.add("Pad", other, pads, mode=self.pick("constant", "edge"))

    def gated(self, x):
        """Squeeze and excite."""
        x = self.bytes(self.conv(x))
        pooled = self.pick(
            lambda: self.add("GlobalAveragePool", x),
            lambda: self.add("ReduceMean", x, axes=range(2, 2 + self.rank)),
            lambda: self.add("ReduceMax", x, axes=range(2, 2 + self.rank)),
        )()
        gate = self.bytes(self.add("HardSigmoid", self.bytes(pooled)))
        return self.bytes(self.add("Mul", *self.pick((x, gate), (gate, x))))

    def averaged(self, x):
        self.size = self.size // 2 + 1
        window = {"kernel_shape": [2] * self.rank, "strides": [2] * self.rank}
        mean = self.add("AveragePool", x, pads=[1] * 2 * self.rank, count_include_pad=1, **window)
        return self.pick(
            lambda: mean,
            lambda: self.add("Trunc", mean, 1 / 64, 0, 8, 4, domain=QONNX),
            lambda: self.add("Trunc", mean, 1 / 64, 0, 8, 1 / 4, 3, domain=QONNX),
        )()

    def shuffled(self, x):
        x = self.plain(x)
        if self.channels == 1:
            return x
        return self.add("Concat", *reversed(self.split(x, [1, self.channels - 1], axis=1)), axis=1)

    def classifier(self, x):
        weights = self.weights((5, self.channels * self.size**self.rank))
        x = self.add("Flatten", x)
        if self.pick(0, 1):
            return self.add("Gemm", x, weights, np.arange(5) / 2, transB=1)
        return self.add("Relu", self.add("MatMul", x, self.add("Transpose", weights)))
