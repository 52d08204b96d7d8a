"""8-bit weights for layers whose inputs have no measured range: recurrent ones, and those in a loop's body.

LSTM, MatMul and Gemm then run on ONNX Runtime's dynamic integer kernels. The weights of the others are expanded
by Cast and Mul, which it does once, when it loads the model; DequantizeLinear would run at every call.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from calibrate.rules.onnx.packing import LAYERS, RECURRENT
from calibrate.rules.rule import PACKED
from qtools.dtypes import Array
from qtools.formats.onnx.nesting import all_graphs, set_nodes
from qtools.formats.onnx.reader import subgraphs

_CONTRIB, _MIDDLE = "com.microsoft", 128


def pack_weights(proto: ModelProto) -> None:
    """Of the nodes that are marked so, and of all layers inside them."""
    packer = _Packer(proto.graph)
    packer.pack(proto.graph, {}, False)
    graphs = list(all_graphs(proto.graph))
    nodes = [node for graph in graphs for node in graph.node]
    read = {
        *(name for node in nodes for name in node.input),
        *(value.name for graph in graphs for value in graph.output),
    }
    for graph in graphs:
        for index in reversed([n for n, constant in enumerate(graph.initializer) if constant.name not in read]):
            del graph.initializer[index]
        for index in reversed(
            [n for n, node in enumerate(graph.node) if node.op_type == "Constant" and node.output[0] not in read]
        ):
            del graph.node[index]
    if any(node.domain == _CONTRIB for node in nodes) and all(entry.domain != _CONTRIB for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(_CONTRIB, 1))


class _Packer:
    def __init__(self, outermost: GraphProto) -> None:
        self.outermost = outermost
        self.stored: dict[tuple[str, bytes], str] = {}
        self.count = 0

    def pack(self, graph: GraphProto, outer: dict[str, TensorProto], is_due: bool) -> None:
        constants = outer | {constant.name: constant for constant in graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}
        nodes: list[NodeProto] = []
        for node in graph.node:
            is_marked = is_due or node.doc_string == PACKED
            node.doc_string = node.doc_string.removeprefix(PACKED)
            for inner in subgraphs(node):
                self.pack(inner, constants, is_marked)
            weights = [constants.get(name) for name in node.input[1 : 3 if node.op_type in RECURRENT else 2]]
            arrays = [
                numpy_helper.to_array(w) for w in weights if w and w.data_type == TensorProto.FLOAT and len(w.dims) > 1
            ]
            is_layer = node.op_type in LAYERS and not node.domain and len(arrays) == len(weights)
            nodes += self.packed(node, arrays) if is_marked and is_layer else [node]
        set_nodes(graph, nodes)

    def packed(self, node: NodeProto, arrays: list[Array]) -> Iterator[NodeProto]:
        options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "LSTM" and not options.pop("layout", 0):
            inputs = [*node.input, *[""] * (8 - len(node.input))]
            for index, values in enumerate(arrays, 1):
                inputs[index], *encoding = self.unsigned(inputs[index], values.swapaxes(1, 2))
                inputs += encoding
            yield helper.make_node("DynamicQuantizeLSTM", inputs, node.output, node.name, domain=_CONTRIB, **options)
        elif (
            node.op_type in ("MatMul", "Gemm")
            and arrays[0].ndim == 2
            and not options.get("transA")
            and options.get("beta", 1) == 1
        ):
            matrix = arrays[0].T if options.get("transB") else arrays[0]
            yield from self.dynamic_product(node, matrix * np.float32(options.get("alpha", 1)))
        else:
            for index, values in enumerate(arrays, 1):
                axes = (2,) if node.op_type in RECURRENT else tuple(range(1, values.ndim))
                name, (integers, scales) = node.input[index], _rounded(values, axes)
                wide, node.input[index] = self.fresh(name), self.fresh(name)
                yield helper.make_node("Cast", [self.store(f"{name}/int8", integers)], [wide], to=TensorProto.FLOAT)
                yield helper.make_node("Mul", [wide, self.store(f"{name}/scale", scales)], [node.input[index]])
            yield node

    def dynamic_product(self, node: NodeProto, matrix: Array) -> Iterator[NodeProto]:
        weights, weight_scales, weight_zero = self.unsigned(node.input[1], matrix)
        data, scale, zero, sums, wide, scales, product = (self.fresh(node.output[0]) for _ in range(7))
        has_bias = any(node.input[2:])
        yield helper.make_node("DynamicQuantizeLinear", node.input[:1], [data, scale, zero])
        yield helper.make_node("MatMulInteger", [data, weights, zero, weight_zero], [sums])
        yield helper.make_node("Cast", [sums], [wide], to=TensorProto.FLOAT)
        yield helper.make_node("Mul", [scale, weight_scales], [scales])
        yield helper.make_node("Mul", [wide, scales], [product] if has_bias else node.output)
        if has_bias:
            yield helper.make_node("Add", [product, node.input[2]], node.output)

    def unsigned(self, name: str, values: Array) -> tuple[str, str, str]:
        """Weights [..., in, out], their scales and their zero points. The kernels for int8 saturate on some CPUs."""
        integers, scales = _rounded(values, (-2,))
        scales = scales.squeeze(-2)
        return (
            self.store(f"{name}/uint8", (integers.astype(np.int16) + _MIDDLE).astype(np.uint8)),
            self.store(f"{name}/scale", scales),
            self.store(f"{name}/zero_point", np.full(scales.shape, _MIDDLE, np.uint8)),
        )

    def store(self, stem: str, values: Array) -> str:
        key = f"{stem}{values.shape}", values.tobytes()
        if key not in self.stored:
            self.stored[key] = self.fresh(stem)
            self.outermost.initializer.append(numpy_helper.from_array(np.ascontiguousarray(values), self.stored[key]))
        return self.stored[key]

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}/packed_{self.count}"


def _rounded(values: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    scales = (np.maximum(np.abs(values).max(axes, keepdims=True), 1e-20) / 127).astype(np.float32)
    return np.rint(values / scales).astype(np.int8), scales
