"""A launch for each kernel that the `candle-kernels` crate compiles to PTX."""

import re
import subprocess

import nvrtc

FILES = [
    "affine",
    "binary",
    "cast",
    "conv",
    "fill",
    "indexing",
    "quantized",
    "reduce",
    "sort",
    "ternary",
    "unary",
]
KERNEL = r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+) ?\(([^)]*)\)'
TYPES = {
    **{"float": "f32", "double": "f64", "__half": "f16", "half": "f16", "__nv_bfloat16": "bf16"},
    **{"uint8_t": "u8", "int16_t": "i16", "uint32_t": "u32", "int32_t": "i32", "int64_t": "i64"},
    **{"int": "i32", "unsigned int": "u32", "size_t": "u64", "bool": "u8", "void": "bytes"},
    **{"__nv_fp8_e4m3": "f8", "dfloat": "f32", "int8_t": "i8"},
}
IMAGE = [2, 3, 6, 6, 108, 36, 6, 1]
LINE = [2, 3, 10, 30, 10, 1]
# Values of parameters by name, unless the kernel's row below says otherwise.
DEFAULTS = dict(
    numel=210, num_dims=3, info=[5, 6, 7, 1, 35, 5], mul=3, add=2, value=5, inp=5, param=1.5,
    dims_and_strides=[5, 6, 7, 42, 7, 1, 1, 35, 5], stride=1, padding=1, dilation=1, out_padding=0,
    w_out=6, h_out=6, w_k=3, h_k=3, w_stride=3, h_stride=3, src_numel=216, d1=9, d2=11, src_s=13,
    dst_s=12, left_size=5, src_dim_size=9, ids_dim_size=6, dst_dim_size=9, right_size=7, eps=1e-3,
    n_cols=100, block_size=64, ncols=512, nrows=4, ncols_x=512, nrows_x=4, nrows_y=512, nrows_dst=4,
    el_to_sum_per_block=42, stride_b=0,
)  # fmt: skip
# The first row whose pattern matches gives the grid, the block and more values.
ROWS = [
    ("conv1d", [2], [128], dict(num_dims=10, info=[*LINE, 4, 3, 3, 9, 3, 1])),
    ("conv2d", [3], [128], dict(info=[*IMAGE, 4, 3, 3, 3, 27, 9, 3, 1])),
    ("conv_transpose1d", [2], [128], dict(l_out=10, info=[*LINE, 3, 4, 3, 12, 3, 1])),
    ("conv_transpose2d", [3], [128], dict(info=[*IMAGE, 3, 4, 3, 3, 36, 9, 3, 1])),
    ("(avg|max)_pool", [1], [64], dict(info=IMAGE)),
    ("upsample", [4], [128], dict(info=IMAGE, w_out=9, h_out=9, w_scale=2 / 3, h_scale=2 / 3,
        align_corners=0, has_scale_h=0, has_scale_w=1, scale_h_factor=1.5, scale_w_factor=1.5)),
    ("im2col1d", [2], [128], dict(info=LINE, dst_numel=60, l_out=10, l_k=3)),
    ("im2col", [16], [128], dict(info=IMAGE, dst_numel=1944)),
    ("col2im1d", [1], [128], dict(dst_el=72, l_out=12, l_in=10, c_out=3, k_size=3)),
    ("is_", [2], [128], dict(info=[5, 9, 7, 63, 7, 1])),
    ("where", [2], [128], dict(info=[5, 6, 7, 42, 7, 1, 1, 35, 5, 42, 7, 1])),
    ("dequantize_block_q[2356]_K", [2], [64], {}),
    ("dequantize_block", [2], [32], dict(k=16)),
    ("get_rows_q[2356]_K", [1, 2], [64], dict(ne00=256, nb01=840)),
    ("get_rows", [1, 2], [32], dict(ne00=256, nb01=840)),
    ("dequantize_mul_mat_vec", [4], [32], {}),
    ("mul_mat_vec.*1$", [4], [32, 4], {}),
    ("mul_mat_vec.*[234]$", [2], [32, 4], {}),
    ("mul_mat_vec", [2], [32, 2], {}),
    ("quantize_q8_1", [2], [256], dict(kx=500, kx_padded=512)),
    ("mul_mat_q", [1], [32, 4], dict(ncols_y=3, nrows_x=128, nrows_dst=128)),
    ("indexed_moe", [2, 2, 2], [32, 4], dict(n=2, k=512, batch=2, topk=2, k_padded=512,
        input_dim1=1)),
    ("fast_sum_small", [1], [32], dict(dst_el=30, el_to_sum_per_block=7)),
    ("softmax", [3], [1, 32], {}),
    ("(rms|layer)norm", [1], [1024], dict(n_cols=1100, block_size=1024)),
    ("rope", [2], [128], dict(bh=6, td=64, d=16, b=2, t=4, h=3)),
    ("sum_", [2], [128], dict(num_sum_dims=1, info=[5, 6, 7, 42, 7, 1, 6, 7])),
    ("fast_", [5], [64], dict(src_numel=210)),
    ("asort", [3], [64], dict(ncols=50, ncols_pad=64, shared=256)),
    ("", [2], [128], {}),
]  # fmt: skip


def argument(declaration, values):
    *words, name = re.findall(r"\w+", declaration)
    kind = TYPES[" ".join(word for word in words if word not in ("const", "__restrict__"))]
    if "*" not in declaration:
        return {"type": kind, "value": values[name]}
    if name in ("info", "dims_and_strides"):
        return {"type": kind, "values": values[name]}
    if name == "vx":
        return {"type": kind, "bytes": 1 << 17}
    return {"type": kind, "written": "const" not in words, "least": 1 - (name == "ids")}


def jobs(source, folder):
    found = []
    for file in FILES:
        text, module = (source / f"{file}.cu").read_text(), f"candle-{file}.ptx"
        nvrtc.compile_to(folder / module, "#include <math.h>\n" + text, f"-I{source}")
        text = re.sub("#include.*", "", (source / "binary_op_macros.cuh").read_text() + text)
        command = ["g++", "-E", "-P", "-x", "c++", "-D__CUDA_ARCH__=890", "-"]
        text = subprocess.run(command, input=text, capture_output=True, text=True).stdout
        for name, parameters in re.findall(KERNEL, " ".join(text.split())):
            _, grid, block, values = next(row for row in ROWS if re.match(row[0], name))
            arguments = [argument(it, DEFAULTS | values) for it in parameters.split(",")]
            shape = {"grid": [*grid, 1, 1][:3], "block": [*block, 1, 1][:3]}
            shape["shared"] = values.get("shared", 0)
            found.append({"module": module, "name": name, "arguments": arguments} | shape)
    return found
