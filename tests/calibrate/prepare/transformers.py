"""Norms as converters spell them, and small transformers with the outliers that trained ones have."""

import numpy as np

from calibrate.prepare import apply
from calibrate.prepare.norms import rebuild_norms, spell_out_norms
from calibrate.refine.outliers import tame_outliers
from qtools.formats import read_model, write_model
from tests.calibrate.prepare.repair_support import context_for
from tests.support import worst_sqnr

EPSILON = 1e-3


def mean(b, x, kind="MEAN"):
    return b.op(kind, [x, [-1]], (*x.shape[:-1], 1), keep_dims=True)


def rsqrt(b, variance, epsilon=EPSILON):
    return b.op("RSQRT", [b.op("ADD", [variance, epsilon])])


def plain(b, x, gamma, beta, epsilon=EPSILON):
    centred = b.op("SUB", [x, mean(b, x)])
    factor = rsqrt(b, mean(b, b.op("MUL", [centred, centred])), epsilon)
    return b.op("ADD", [b.op("MUL", [b.op("MUL", [centred, factor]), gamma]), beta])


def keras(b, x, gamma, beta):
    centre = mean(b, x)
    drift = b.op("SQUARE", [mean(b, b.op("SUB", [x, centre]))])
    variance = b.op("SUB", [mean(b, b.op("SQUARED_DIFFERENCE", [x, centre])), drift], fused_activation_function=1)
    factor = b.op("MUL", [rsqrt(b, variance), gamma], x.shape)
    return b.op("ADD", [b.op("MUL", [x, factor]), b.op("SUB", [beta, b.op("MUL", [centre, factor], x.shape)], x.shape)])


def torch(b, x, gamma, beta):
    def column(values):
        return b.op("RESHAPE", [values, [1, x.shape[1], 1]], (1, x.shape[1], 1))

    centre = b.op("MEAN", [x, [0, 2]], x.shape[1:2])
    factor = rsqrt(b, b.op("MEAN", [b.op("SQUARED_DIFFERENCE", [x, column(centre)]), [0, 2]], centre.shape))
    shift = b.op("SUB", [0.0, b.op("MUL", [factor, centre])], centre.shape)
    normalized = b.op("ADD", [b.op("MUL", [x, column(factor)]), column(shift)])
    return b.op("ADD", [b.op("MUL", [normalized, gamma]), beta])


def onnx(b, x, gamma, beta):
    centred = b.op("SUB", [x, b.op("MUL", [mean(b, x, "SUM"), 1 / x.shape[-1]])])
    variance = b.op("DIV", [mean(b, b.op("POW", [centred, 2.0]), "SUM"), float(x.shape[-1])])
    return b.op("DIV", [centred, b.op("SQRT", [b.op("ADD", [variance, EPSILON])])])


def flax(b, x, gamma, beta):
    centre = mean(b, x)
    variance = b.op("SUB", [mean(b, b.op("SQUARE", [x])), b.op("SQUARE", [centre])])
    factor = rsqrt(b, b.op("MAXIMUM", [variance, 0.0]))
    return b.op("ADD", [b.op("MUL", [b.op("SUB", [x, centre]), factor]), beta], fused_activation_function=1)


def rms(b, x, gamma, beta, epsilon=EPSILON):
    factor = b.op("POW", [b.op("ADD", [mean(b, b.op("MUL", [x, x])), epsilon]), -0.5])
    return b.op("MUL", [b.op("MUL", [x, factor]), gamma])


SPELLINGS = [plain, keras, torch, onnx, flax, rms]


def norm(b, x, spelling=plain, **options):
    width = x.shape[-1]
    return spelling(b, x, b.rng.uniform(0.5, 1.5, width), b.rng.normal(size=width) / 5, **options)


def attention(b, x):
    queries, keys, values = (b.dense(x, x.shape[-1]) for _ in range(3))
    logits = b.op("BATCH_MATMUL", [queries, keys], (*x.shape[:-1], x.shape[-2]), adj_y=True)
    weights = b.op("SOFTMAX", [b.op("MUL", [logits, x.shape[-1] ** -0.5])], beta=1.0)
    return b.dense(b.op("BATCH_MATMUL", [weights, values], x.shape), x.shape[-1])


def feed_forward(b, x, gated=False, loud=False):
    """A loud block has one neuron that fires on few rows, and then writes a huge value to channel 3."""
    width = x.shape[-1]
    up, bias, down = b.weights((4 * width, width), width), np.zeros(4 * width), b.weights((width, 4 * width), 4 * width)
    if loud:
        up[0], bias[0], down[:, 0], down[3, 0] = 40 * up[0], -50, 0, 5
    hidden = b.dense(x, 4 * width, weights=up, bias=bias)
    if gated:
        hidden = b.op("MUL", [b.op("MUL", [hidden, b.op("LOGISTIC", [hidden])]), b.dense(x, 4 * width)])
    return b.dense(hidden if gated else b.op("GELU", [hidden]), width, weights=down)


def embed(b, width=64, outlier=1.0):
    x = b.input("x", (1, 12, 16))
    weights = b.weights((width, 16), 16)
    weights[5] *= outlier
    return b.op("ADD", [b.dense(x, width, weights=weights), b.rng.normal(size=(1, 12, width)) / 5])


def post_norm(b, outlier=1.0, loud=False, epsilon=1e-12):
    x = norm(b, embed(b, outlier=outlier), epsilon=epsilon)
    x = norm(b, b.op("ADD", [x, attention(b, x)]), epsilon=epsilon)
    return norm(b, b.op("ADD", [feed_forward(b, x, loud=loud), x]), epsilon=epsilon)


def pre_norm(b, outlier=1.0, loud=False, spelling=plain):
    x = embed(b, outlier=outlier)
    x = b.op("ADD", [x, attention(b, norm(b, x, spelling))])
    x = b.op("ADD", [x, feed_forward(b, norm(b, x, spelling), gated=spelling is rms, loud=loud)])
    return b.dense(norm(b, x, spelling), 10)


def prepared(content, data, **options):
    """The rewritten model and the notes on it, having checked that it computes the same."""
    model = read_model(content)
    context = context_for(model, data, **{"effort": "default"} | options)
    outliers = [tame_outliers] * ("equalization" in context.options.steps)
    model, notes = apply([rebuild_norms, *outliers, spell_out_norms], model, context)
    assert worst_sqnr(content, write_model(model), data) > 100
    return model, " ".join(notes)


def kinds(model):
    return [op.kind for op in model.ops()]
