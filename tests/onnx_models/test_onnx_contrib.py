"""ONNX Runtime's own ops, and Fourier transforms, against NumPy."""

import math

import numpy as np
import pytest
from onnx_cases import write_model

import tilewright as tw

pytestmark = pytest.mark.usefixtures("scratch")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def close(results, *expected):
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right, rtol=1e-4, atol=2e-5)


def rms_norm(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def layer_norm(x, scale, shift):
    return rms_norm(x - x.mean(-1, keepdims=True), scale) + shift


def attention(q, k, v, added, scale):
    q, k, v = (x.reshape(*x.shape[:2], 2, -1) for x in (q, k, v))
    mass = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) * scale + added)
    mixed = np.einsum("bhqk,bkhd->bqhd", mass / mass.sum(-1, keepdims=True), v)
    return mixed.reshape(*q.shape[:2], -1)


def test_an_optimized_encoder(backend):
    words, places, w = floats(9, 8), floats(7, 8), floats(8, 24) / 4
    scale, shift, bias, biases = floats(8), floats(8), floats(8), floats(24)
    path = write_model(
        """g (int32[b, 5] ids, int32[b, 5] mask) => (float y, float total) {
            x, lengths = com.microsoft.EmbedLayerNormalization<epsilon = 1e-5>(
                ids, "", words, places, "", scale, shift, mask)
            mixed = com.microsoft.Attention<num_heads = 2>(x, w, biases, lengths)
            z, "", "", total = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(
                mixed, x, scale, shift, bias)
            y = com.microsoft.BiasGelu(z, bias)
        }""",
        **{"words": words, "places": places, "w": w, "biases": biases},
        **{"scale": scale, "shift": shift, "bias": bias},
    )
    ids, mask = RNG.integers(0, 9, (2, 5), "i4"), np.array([[1] * 5, [1, 1, 0, 0, 0]], "i4")
    x = layer_norm(words[ids] + places[:5], scale, shift)
    added = np.where(mask, 0, -np.inf)[:, None, None]
    total = attention(*np.split(x @ w + biases, 3, 2), added, 0.5) + x + bias
    z = layer_norm(total, scale, shift) + bias
    close(
        backend(tw.load(path))(ids, mask), z * (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2, total
    )


def test_the_other_spellings():
    path = write_model(
        """g (float[2, n, 8] x, float[2, n, 8] k, float[8] w, int32[2, n] mask)
                => (float a, float b, float c, float d, float e, float f) {
            a = com.microsoft.FastGelu(x, w)
            b = com.microsoft.QuickGelu(x)
            c = SimplifiedLayerNormalization<epsilon = 1e-5>(x, w)
            d = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, k, w, w)
            e = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, k)
            f = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.25, unidirectional = 1>(
                x, k, x, "", mask)
        }"""
    )
    x, k, w, mask = (
        floats(2, 3, 8),
        floats(2, 3, 8),
        floats(8),
        np.array([[1, 0, 1], [1] * 3], "i4"),
    )
    y, added = x + w, np.where(mask[:, None, None] * np.tri(3), 0, -np.inf)
    close(
        tw.interpret(tw.load(path))(x, k, w, mask),
        y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
        x / (1 + np.exp(-1.702 * x)),
        *(rms_norm(z, w) for z in (x, y + k)),
        x @ k.swapaxes(1, 2) / 2,
        attention(x, k, x, added, 0.25),
    )


def test_weights_in_blocks_with_a_last_one_that_is_short(backend):
    codes, zeros = RNG.integers(0, 16, (5, 3, 16), "u1"), RNG.integers(0, 16, (5, 4), "u1")
    scale, x, sizes = floats(5, 3) / 8, floats(2, 40), "K = 40, N = 5, block_size = 16"
    path = write_model(
        f"""g (float[n, 40] x) => (float a, float b, float c) {{
            a = com.microsoft.MatMulNBits<{sizes}>(x, pairs, scale, zeros)
            b = com.microsoft.MatMulNBits<{sizes}>(x, pairs, scale)
            c = com.microsoft.MatMulNBits<{sizes}, bits = 8>(x, codes, scale)
        }}""",
        **{"codes": codes, "scale": scale.ravel()},
        pairs=codes[..., ::2] | codes[..., 1::2] << 4,
        zeros=(zeros[:, ::2] | zeros[:, 1::2] << 4).ravel(),
    )
    weights = ((codes.astype("f8") - z) * scale[..., None] for z in (zeros[:, :3, None], 8, 128))
    close(backend(tw.load(path))(x), *(x @ w.reshape(5, 48)[:, :40].T for w in weights))


def test_what_they_lack_is_refused():
    path = write_model(
        """g (float[1, 2, 4] x, float[4, 12] w) => (float y) {
            y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w)
        }"""
    )
    with pytest.raises(tw.ProgramError, match=r"(?s)onnx:1:.*Attention` takes no rotary"):
        tw.interpret(tw.load(path))


def in_heads(x, depth=4):
    return x.reshape(*x.shape[:2], -1, depth).swapaxes(1, 2)


def test_attention_with_a_cache():
    path = write_model(
        """g (float[2, n, 8] x, float[8, 24] w, float[2, 2, 2, p, 4] past)
                => (float y, float present) {
            y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(
                x, w, "", "", past)
        }"""
    )
    for length in (0, 4):
        x, w, past = floats(2, 3, 8), floats(8, 24) / 4, floats(2, 2, 2, length, 4)
        q, *new = np.split(x @ w, 3, 2)
        present = np.concatenate([past, [*map(in_heads, new)]], 3)
        added = np.where(np.tri(3, length + 3, length), 0, -np.inf)
        right = attention(q, *present.swapaxes(2, 3), added, 0.5)
        close(tw.interpret(tw.load(path))(x, w, past), right, present)


def test_a_decoders_grouped_attention(backend):
    """A padded prompt, a step of sequences of two lengths, and a step in a longer cache."""
    cos, sin, sinks = floats(9, 2), floats(9, 2), floats(2)
    path = write_model(
        """g (float[b, s, 16] x, float[b, 1, p, 4] k, float[b, 1, p, 4] v, int32[b] last,
                int32[t] mask) => (float y, float keys, float values) {
            total = Size(mask)
            y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 3
            >(x, "", "", k, v, last, total, cos, sin, "", "", sinks)
        }""",
        **{"cos": cos, "sin": sin, "sinks": sinks},
    )
    decoder = backend(tw.load(path))
    for rows, room, total, last in (3, 0, 3, [2, 1]), (1, 4, 5, [4, 2]), (2, 8, 6, [5]):
        x, past = floats(len(last), rows, 16), floats(2, len(last), 1, room, 4)
        y, *present = decoder(x, *past, np.array(last, "i4"), np.ones(total, "i4"))
        for at, end in enumerate(np.add(last, 1)):
            start, heads = 0 if rows == total else end - rows, in_heads(x)[at]
            turned = (heads[:3, :, :2] + 1j * heads[:3, :, 2:]) * (cos + 1j * sin)[start:][:rows]
            *q, k = np.concatenate([turned.real, turned.imag], -1)
            cache = np.zeros((2, max(room, total), 4))
            cache[:, : start + rows] = np.concatenate([past[:, at, 0, :start], [k, heads[3]]], 1)
            close([own[at, 0] for own in present], *cache)
            for row in range(end - start):
                keys, values = cache[:, max(0, start + row - 2) : start + row + 1]
                mass = np.exp(np.array(q)[:, row] @ keys.T / 2)
                right = mass @ values / (mass.sum(1) + np.exp(sinks))[:, None]
                close([y[at, row]], right.ravel())
    with pytest.raises(tw.ExecutionError, match="range"):
        decoder(x, *past, np.array([6], "i4"), np.ones(total, "i4"))


def test_rotary_embeddings_and_gathered_blocks():
    codes, scale, cos, sin = RNG.integers(0, 16, (5, 32), "u1"), floats(5, 2), *floats(2, 9, 4)
    path = write_model(
        """g (int64[2, n] ids, int64[1] start) => (float x, float y) {
            x = com.microsoft.GatherBlockQuantized<block_size = 16>(pairs, ids, scale)
            y = com.microsoft.RotaryEmbedding<interleaved = 1>(x, start, cos, sin)
        }""",
        **{"pairs": codes[:, ::2] | codes[:, 1::2] << 4, "scale": scale, "cos": cos, "sin": sin},
    )
    ids = RNG.integers(-5, 5, (2, 3))
    x = ((codes - np.float32(8)) * scale.repeat(16, 1))[ids]
    y = x.reshape(2, 3, 4, 8).view("c8") * (cos + 1j * sin)[4:7, None]
    close(tw.interpret(tw.load(path))(ids, np.array([4])), x, y.view("f4").reshape(x.shape))


def test_ops_between_quantizations():
    a, b = RNG.integers(0, 256, (2, 1, 2, 3, 4), "u1")
    w, bias = RNG.integers(-128, 128, (5, 24), "i1"), np.arange(5, dtype="i4") * 999
    path = write_model(
        """g (uint8[1, 2, 3, 4] a, uint8[1, 2, 3, 4] b)
                => (uint8 c, uint8 d, uint8 e, uint8 f, uint8 g, uint8 h) {
            c = com.microsoft.QLinearAdd(a, s, z, b, t, z, t, z)
            d = com.microsoft.QLinearLeakyRelu<alpha = 0.3>(a, s, z, t, z)
            e = com.microsoft.QLinearGlobalAveragePool(a, s, z, t, z)
            f = com.microsoft.QLinearConcat<axis = 1>(t, z, a, s, z, b, t, z)
            g = com.microsoft.QLinearSoftmax<opset = 13, axis = 2>(a, s, z, t, z)
            row = Flatten(a)
            h = com.microsoft.QGemm<transB = 1, alpha = 0.02>(row, s, z, w, t, "", bias, t, z)
        }""",
        **{"s": np.float32(0.0171), "t": np.float32(0.031), "z": np.uint8(99), "w": w},
        bias=bias,
    )
    x, y = (a - 99.0) * 0.0171, (b - 99.0) * 0.031
    sums = ((a.reshape(1, 24) - 99.0) @ w.T + bias) * 0.02 * 0.0171 * 0.031
    exact = x + y, np.maximum(x, 0.3 * x), x.mean((2, 3), keepdims=True), np.hstack([x, y])
    exact += np.exp(x) / np.exp(x).sum(2, keepdims=True), sums
    codes = (np.clip(np.rint(z / 0.031) + 99, 0, 255) for z in exact)
    close(tw.interpret(tw.load(path))(a, b), *codes)


def test_a_dynamically_quantized_lstm():
    w, r = (RNG.integers(-64, 65, (1, rows, 12), "i1") for rows in (4, 3))
    path = write_model(
        """g (float[n, 1, 4] x) => (float y) {
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 3>(
                x, w, r, "", "", "", "", "", s, z, s, z)
        }""",
        **{"w": w, "r": r, "s": np.float32([0.02]), "z": np.int8([0])},
    )

    def rounded(x):
        low, high = x.min(initial=0), x.max(initial=0)
        step = (high - low) / 255 or 1
        zero = np.rint(-low / step)
        return (np.clip(np.rint(x / step) + zero, 0, 255) - zero) * step

    x, hidden, cell = floats(3, 1, 4), [np.zeros((1, 3))], 0
    for row in rounded(x) @ w[0] * 0.02:
        *gates, new = np.split(row + rounded(hidden[-1]) @ r[0] * 0.02, 4, 1)
        admitted, shown, kept = 1 / (1 + np.exp(-np.array(gates)))
        cell = kept * cell + admitted * np.tanh(new)
        hidden.append(shown * np.tanh(cell))
    close([tw.interpret(tw.load(path))(x)], np.array(hidden[1:])[:, None])


def test_fourier_transforms(backend):
    path = write_model(
        """g (float[2, n, 2] z, float[2, n, 1] x, float[6] window)
                => (float a, float b, float c, float d) {
            a = DFT<inverse = 1>(z)
            b = DFT<onesided = 1>(x, nine)
            c = DFT<inverse = 1, onesided = 1>(z, nine)
            signal = Squeeze(x, axes)
            d = STFT(signal, two, window)
        }""",
        nine=9,
        two=2,
        axes=[2],
    )
    z, x, window = floats(2, 8, 2), floats(2, 8), floats(6)
    given, frames = z.view("c8")[..., 0], np.stack([x[:, :6], x[:, 2:]], 1)
    a, b, d = (
        np.stack([y.real, y.imag], -1)
        for y in (np.fft.ifft(given), np.fft.rfft(x, 9), np.fft.rfft(frames * window))
    )
    results = backend(tw.load(path))(z, x[..., None], window)
    close(results, a, b, np.fft.irfft(given, 9)[..., None], d)
