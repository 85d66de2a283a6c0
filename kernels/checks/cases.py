"""One list of op cases for every backend. The tests, `iris doctor` and the kernel benchmark all run it."""

from dataclasses import replace

from iris_cli.kernels.checks.bench import case
from iris_cli.kernels.checks.formulas import (
    FORMULAS,
    activate,
    activated_linear,
    adapted_linear,
    adapted_mlp,
    add,
    attention,
    biased_mlp,
    cast,
    conv,
    dequantize,
    fill,
    gated_linear,
    group_norm,
    int8_attention,
    layer_norm,
    linear,
    match_lengths,
    normals,
    outliers,
    patched_linear,
    pixel_norm,
    quantized_block,
    rms_norm,
    rope,
    sandwich_norm,
    segmented_attention,
    stored_linear,
    upsample,
)
from iris_cli.kernels.contract import Wrap
from iris_cli.kernels.quant.formats import FORMATS, RARE_FORMATS

CASES = [
    case(linear, 33, 3072, (128, 64, 64)),
    case(linear, 1, 256, (3072,), wide=True),
    case(linear, 19, 128, (3072,), wide=True),
    case(linear, 130, 3300, (391,)),
    case(linear, 7, 37, (13, 6), bias=True),
    case(gated_linear, 67, 3300, (202, 202), leading=24),
    case(gated_linear, 1100, 72, (512,), leading=8),
    case(gated_linear, 5, 37, (7, 19)),
    case(stored_linear, 9, 1030, 50, "bfloat16", "float16", "float32"),
    case(stored_linear, 5, 96, 131, "Q8_0", "nvfp4"),
    *(case(dequantize, name, 5, 768) for name in FORMATS),
    case(stored_linear, 5, 96, 37, *(name for name in RARE_FORMATS if name.islower())),
    case(dequantize, "grouped_int6", 7, 128, rotation=64),
    case(dequantize, "nvfp4", 7, 96, smoothed=True),
    case(dequantize, "Q8_0", 67, 96),
    case(dequantize, "e4m3", 1, 16),
    case(dequantize, "int8", 7, 512, rotation=256),
    case(adapted_linear, 19),
    case(patched_linear, 19),
    *(case(norm, *size) for norm in (layer_norm, rms_norm) for size in ((37, 3072), (5, 2560), (3, 4096), (9, 77))),
    case(layer_norm, 3, 1160),
    case(layer_norm, 2, 1283),
    case(sandwich_norm, 37, 3840),
    case(sandwich_norm, 9, 77, gated=False),
    case(add, 37, 3072, 1),
    case(add, 301, 128, 301),
    case(add, 5, 3, 1),
    case(cast, 37, 2560),
    case(cast, 300, 13),
    case(fill, 17, 3840),
    case(rope, 37, 24, 24, 128, halves=False),
    case(rope, 19, 32, 8, 128, halves=True),
    *(case(rope, 5, 3, 2, size, halves=halves) for size in (6, 24, 320) for halves in (False, True)),
    case(rope, 19, 3, 3, 72, halves=True, normed=False),
    case(rope, 5, 3, 2, 80, halves=False, normed=False),
    case(attention, 131, 131, 24, 24, 128),
    case(attention, 64, 14, 32, 8, 128, causal=True),
    case(attention, 70, 70, 4, 1, 32, causal=True),
    case(attention, 450, 401, 2, 2, 34, causal=True),
    case(attention, 9, 801, 2, 1, 128),
    case(attention, 270, 449, 3, 3, 128, sharpness=8),
    case(attention, 1, 1, 1, 1, 128),
    case(attention, 240, 240, 1, 1, 512),
    case(attention, 35, 35, 1, 1, 512),
    *(case(attention, 35, 35, 1, 1, size) for size in (384, 768, 1152)),
    *(case(attention, 70, 70, 3, 3, size) for size in (72, 80)),
    case(attention, 19, 45, 48, 12, 128),
    case(attention, 70, 211, 4, 2, 128, causal=True, offset=141),
    case(attention, 9, 30, 2, 2, 32, causal=True, offset=5),
    case(segmented_attention, (12, 12, 12), 4, 2, 128),
    case(segmented_attention, (64, 64, 16, 64, 4, 4, 1), 2, 2, 80),
    case(activate, "silu", 37, 9216, 3, leading=3072),
    *(case(activate, function, *size) for function in FORMULAS for size in ((9, 77, 3), (5, 1024, 4000))),
    *(case(activate, function, 1, 3072, 1, plain=True) for function in FORMULAS),
    case(activated_linear, "gelu_tanh", 67, 128, 256),
    case(activated_linear, "gelu", 5, 37, 19, bias=False),
    case(biased_mlp, 67, 128, 256),
    case(biased_mlp, 5, 37, 19),
    case(match_lengths, 301, 64),
    case(match_lengths, 9, 77),
    case(conv, (12, 10, 128), 128),
    case(conv, (9, 7, 128), 3),
    case(conv, (8, 6, 3), 128),
    case(conv, (5, 7, 512), 256, size=1),
    *(
        case(conv, (8, 6, 32), 32, down=down, wrap=wrap)
        for down in (False, True)
        for wrap in (Wrap(y=True), Wrap(x=True))
    ),
    case(conv, (8, 6, 32), 32, down=True),
    case(conv, (7, 5, 32), 32, wrap=Wrap(True, True)),
    case(group_norm, (67, 45, 128), 32),
    case(group_norm, (9, 11, 512), 32, silu=False, mean=50),
    case(group_norm, (13, 7, 96), 8),
    case(group_norm, (5, 3, 6), 2),
    case(upsample, (9, 7, 256)),
    case(upsample, (3, 5, 3)),
    case(upsample, (3, 5, 48), skipped=48, frames=2),
    case(upsample, (2, 3, 24), skipped=48, frames=2),
    case(upsample, (3, 2, 5), skipped=10),
    *(case(pixel_norm, (7, 11, channels)) for channels in (5, 96, 144)),
    case(pixel_norm, (3, 3, 1152), silu=False),
    case(normals, 42, (128, 112, 112), 5, 37),
    case(normals, 2**63 - 1, (3, 7, 130), 7, 130),
]

# For a backend that quantises. Rounding both sides of a matmul to 8 bits costs about 4% in FP8.
QUANTIZED = [
    replace(each, tolerance=0.05)
    for each in (
        case(outliers, 37, 3072, 256),
        case(outliers, 256, 12288, 128),
        case(outliers, 1, 256, 48),
        case(adapted_linear, 19, lossy=True),
        case(patched_linear, 19, lossy=True),
        case(quantized_block, 37, 3072, 9216),
        case(quantized_block, 130, 256, 768),
    )
]
# Each result here is the matmul of two such, whose errors add in squares.
QUANTIZED.append(replace(case(gated_linear, 70, 256, (208, 208), leading=16, lossy=True), tolerance=0.05 * 2**0.5))
QUANTIZED += [replace(case(adapted_mlp, 70, 256, 320, gated, lossy=True), tolerance=0.1) for gated in (True, False)]

INT8_INPUTS = ("plain", "loud keys", "loud keys, quiet queries", "loud values", "offset keys")
INT8_ATTENTION = [
    replace(each, tolerance=0.02)
    for each in (
        *(case(int8_attention, 131, 449, 4, 4, 128, inputs) for inputs in INT8_INPUTS),
        *(case(int8_attention, 19, 4609, 2, 2, 128, inputs) for inputs in ("plain", "sink")),
        case(int8_attention, 19, 45, 48, 12, 128),
        case(int8_attention, 97, 128, 6, 2, 72),
        case(int8_attention, 70, 65, 3, 3, 32),
        case(int8_attention, 1, 1, 1, 1, 128),
    )
]

# klein 4B's shapes at 1024x1024, each with the least work that it takes in bf16. Their f64 references want a GPU.
FULL_SIZE = [
    (case(linear, 4608, 3072, (9216,)), 2 * 4608 * 3072 * 9216, "FLOP"),
    (case(gated_linear, 4608, 3072, (18432,)), 2 * 4608 * 3072 * 18432, "FLOP"),
    (case(linear, 4608, 12288, (3072,)), 2 * 4608 * 12288 * 3072, "FLOP"),
    (case(attention, 4608, 4608, 24, 24, 128), 4 * 4608**2 * 3072, "FLOP"),
    (case(attention, 4128, 4128, 30, 30, 128), 4 * 4128**2 * 3840, "FLOP"),
    (case(attention, 16384, 16384, 1, 1, 512), 4 * 16384**2 * 512, "FLOP"),
    (case(conv, (512, 512, 256), 256), 18 * 512**2 * 256**2, "FLOP"),
    (case(dequantize, "Q8_0", 3072, 3072), 3072**2 * 49 // 16, "B"),
    (case(layer_norm, 4608, 3072), 12 * 4608 * 3072, "B"),
    (case(sandwich_norm, 4128, 3840), 12 * 4128 * 3840, "B"),
    (case(rope, 4608, 24, 24, 128, halves=False), 4 * 4608 * 6144, "B"),
    (case(activate, "silu", 4608, 9216, 3), 6 * 4608 * 9216, "B"),
    (case(group_norm, (1024, 1024, 128), 32), 6 * 1024**2 * 128, "B"),
    (case(pixel_norm, (1024, 1024, 144)), 4 * 1024**2 * 144, "B"),
    (case(upsample, (512, 512, 256)), 4 * 1024**2 * 256, "B"),
]
