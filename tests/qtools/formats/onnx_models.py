"""ONNX models built, and run, with the onnx and onnxruntime packages alone."""

import tempfile
from collections import Counter

import numpy as np
import pytest

from tests.support import sqnr

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
helper, FLOAT = onnx.helper, onnx.TensorProto.FLOAT


class Net:
    """Tensors are names. Arrays and numbers given as operands become initializers."""

    def __init__(self, opset=17):
        self.rng, self.opset = np.random.default_rng(0), opset
        self.inputs, self.nodes, self.constants = [], [], []

    def input(self, name, shape):
        self.inputs.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return name

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind, *inputs, name=None, results=1, **attributes):
        name = name or f"{kind.lower()}_{len(self.nodes)}"
        outputs = [name, *(f"{name}_{n}" for n in range(1, results))]
        operands = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, operands, outputs, **attributes))
        return name

    def weights(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0])

    def conv(self, x, *shape, **attributes):
        return self.op("Conv", x, self.weights(*shape), self.weights(shape[0]), **attributes)

    def dense(self, x, width, units, name=None):
        return self.op("Add", self.weights(units), self.op("MatMul", x, self.weights(width, units)), name=name)

    def batch_norm(self, x, channels):
        gamma, variance = self.rng.uniform(0.5, 2, (2, channels))
        return self.op("BatchNormalization", x, gamma, self.weights(channels), self.weights(channels), variance)

    def proto(self, *outputs, **fields):
        """An output is a name, or a name and its shape where inference cannot tell that."""
        ends = [
            helper.make_empty_tensor_value_info(end)
            if isinstance(end, str)
            else helper.make_tensor_value_info(end[0], FLOAT, end[1])
            for end in outputs
        ]
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ends, self.constants)
        model = onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=9, **fields)
        )
        model.graph.ClearField("value_info")
        return model

    def bytes(self, *outputs, **fields):
        return self.proto(*outputs, **fields).SerializeToString()

    def samples(self, count=32):
        shapes = {v.name: [d.dim_value or 6 for d in v.type.tensor_type.shape.dim[1:]] for v in self.inputs}
        return {name: self.rng.normal(size=(count, *shape)).astype(np.float32) for name, shape in shapes.items()}


def small_cnn(opset=17, batch=1):
    net = Net(opset)
    x = net.op("Relu", net.batch_norm(net.conv(net.input("x", [batch, 3, 8, 8]), 8, 3, 3, 3, pads=[1] * 4), 8))
    y = net.conv(x, 8, 1, 3, 3, group=8, pads=[1] * 4)
    y = net.op("Clip", y, 0.0, 6.0) if opset > 10 else net.op("Clip", y, min=0.0, max=6.0)
    x = net.op("MaxPool", net.op("Relu", net.op("Add", x, y)), kernel_shape=[2, 2], strides=[2, 2])
    return net, net.dense(net.op("Flatten", x), 128, 10, name="y")


def session(content, optimized_path=""):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = optimized_path
    return ort.InferenceSession(content, options, ["CPUExecutionProvider"])


def run_onnx(content, data):
    """Each output, samples joined on the first axis."""
    runner, count = session(content), len(next(iter(data.values())))
    rows = [runner.run(None, {name: values[n : n + 1] for name, values in data.items()}) for n in range(count)]
    return [np.concatenate(values).astype(np.float64) for values in zip(*rows, strict=True)]


def onnx_sqnr(original, quantized, data):
    onnx.checker.check_model(quantized, full_check=True)
    return min(map(sqnr, run_onnx(original, data), run_onnx(quantized, data)))


def kernels(content):
    """What ONNX Runtime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        session(content, f"{folder}/optimized.onnx")
        return Counter(node.op_type for node in onnx.load(f"{folder}/optimized.onnx").graph.node)
