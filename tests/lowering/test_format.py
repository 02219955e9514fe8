"""The custom call's `problem` attribute, as the native module reads it."""

import json

import pytest

from jax_cudnn_conv._runtime import native

# Programs exported by earlier releases carry attributes like this one, so it must stay readable.
VERSION_1 = (
    '{"activation":"sigmoid","autotune":true,"batch":4,"bias":true,"channels":64,"dilation":[1,1],'
    '"dtype":"bfloat16","features":64,"groups":1,"kernels":true,"op":"fprop","pad_low":[1,1],'
    '"strides":[1,1],"version":1,"window":[3,3],"workspace":3735552,"x_size":[16,16],"y_size":[16,16]}'
)


def test_version_1_attributes_are_read():
    image = [4, 16, 16, 64]
    assert native().buffer_shapes(VERSION_1) == ([image, [64, 3, 3, 64], [64]], [image])


@pytest.mark.parametrize(
    ("fields", "inputs", "outputs"),
    [
        ({"op": "wgrad", "copies": 2}, "xy", [[2, 3, 3, 64, 32]]),
        ({"op": "backward"}, "yxw", [[4, 16, 16, 64], [3, 3, 64, 32]]),
        ({"op": "backward", "transposed": True}, "xyw", [[4, 16, 16, 32], [3, 3, 64, 32]]),
    ],
)
def test_version_1_attributes_of_the_gradients_are_read(fields, inputs, outputs):
    bare = {"activation": "identity", "bias": False, "features": 32, "taps_major": True}
    shapes = {"x": [4, 16, 16, 64], "y": [4, 16, 16, 32], "w": [3, 3, 64, 32]}
    text = json.dumps(json.loads(VERSION_1) | bare | fields)
    assert native().buffer_shapes(text) == ([shapes[role] for role in inputs], outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"op": "fft"}, "unknown name 'fft'"),
        ({"groups": 0}, "must be from 1"),
        ({"groups": 5}, "groups must divide"),
        ({"window": [3]}, "window has the wrong length"),
        ({"strides": [0, 1]}, "must be from 1"),
        ({"y_size": [2, 2]}, "padding that is negative"),
        ({"batch": 2**30}, "more than 2\\^31 - 1 elements"),
        ({"batch": "four"}, "type must be number"),
        ({"activation": "a; b"}, "lower-case name"),
    ],
)
def test_the_native_module_refuses_bad_attributes(change, message):
    with pytest.raises(ValueError, match=message):
        native().buffer_shapes(json.dumps(json.loads(VERSION_1) | change))


VERSION_2 = (
    '{"batch":4,"channels":64,"dtype":"bfloat16","epilogue":[{"extent":"sample","kind":"scale"},'
    '{"extent":"full","kind":"add"},{"constant":0.2,"kind":"leaky_relu"}],"families":["direct"],'
    '"features":32,"inputs":[["x","bfloat16"],["w","bfloat16"],["operand1","bfloat16"],'
    '["operand0","float32"]],"op":"fprop","outputs":[["y","float32"],["saved","float32"]],'
    '"prologue":[{"kind":"silu"}],"prologue_of":"x","saved_at":0,"version":2,"window":[3],'
    '"workspace":0,"x_size":[16],"y_size":[14]}'
)


def test_version_2_gives_its_buffers_in_its_own_order():
    x, y = [4, 16, 64], [4, 14, 32]
    assert native().buffer_shapes(VERSION_2) == ([x, [32, 3, 64], y, [4, 32]], [y, y])


@pytest.mark.parametrize("text", [VERSION_1, VERSION_2])
def test_what_is_written_reads_back_the_same(text):
    written = native().upgraded(text)
    assert native().upgraded(written) == written
    assert native().buffer_shapes(written) == native().buffer_shapes(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"batch"', '"bias":true,"batch"', "unknown field 'bias'"),
        ('"constant"', '"slope"', "unknown field 'slope'"),
        ('"sample"', '"row"', "unknown name 'row'"),
        ('["x","bfloat16"]', '["x","float32"]', "x cannot be float32"),
        ('["operand1","bfloat16"],', "", "operand1 is missing"),
        ('"operand1"', '"operand2"', "operand2 has no place there"),
        ('"saved_at":0,', "", "saved has no place there"),
        ('"saved_at":0', '"saved_at":3', "not one of the epilogue's values"),
        ('["saved","float32"]', '["saved","bfloat16"]', "typed as the result"),
        ('"prologue_of":"x"', '"prologue_of":"y"', "the prologue must be of"),
        ('{"kind":"silu"}', '{"kind":"add","extent":"full"}', "takes operands, by sample"),
        ('{"kind":"silu"}', '{"kind":"add","extent":"sample"}', "operand3 is missing"),
        ('"batch"', '"centres":true,"batch"', "are for a norm"),
        ('{"kind":"silu"}', ",".join(['{"kind":"silu"}'] * 7), "too many steps"),
    ],
)
def test_version_2_refuses_what_it_does_not_know(old, new, message):
    with pytest.raises(ValueError, match=message):
        native().buffer_shapes(VERSION_2.replace(old, new))
