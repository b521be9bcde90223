"""A launch for each function of CUDA's maths library, optimised and in a debug build."""

import nvrtc

UNARY = [
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "cospi",
    "cyl_bessel_i0", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "exp", "exp10", "exp2", "expm1",
    "floor", "j0", "j1", "lgamma", "log", "log10", "log1p", "log2", "logb", "nearbyint", "normcdf",
    "normcdfinv", "rcbrt", "round", "rsqrt", "sin", "sinh", "sinpi", "sqrt", "tan", "tanh",
    "tgamma", "trunc", "y0", "y1", "ilogb", "llround",
]  # fmt: skip
BINARY = ["atan2", "copysign", "fdim", "fmod", "hypot", "nextafter", "pow", "remainder", "rhypot"]
CALLS = {name: f"{name}(x)" for name in UNARY} | {name: f"{name}(x, y)" for name in BINARY}
CALLS |= {"far_sin": "sin(x * (T)1e22)", "far_tan": "tan(x * (T)1e9)", "ldexp": "ldexp(x, i)"}


def jobs(folder):
    found = []
    for build, options in {"optimised": [], "debug": ["-G"]}.items():
        source, module = "", f"maths-{build}.ptx"
        for kind, c_type in {"f32": "float", "f64": "double"}.items():
            for function, call in CALLS.items():
                name = f"{function}_{kind}_{build}"
                source += f"""extern "C" __global__ void {name}({c_type} *v) {{
                    using T = {c_type}; int i = threadIdx.x; T x = v[i], y = v[i + 256];
                    v[i] = {call}; }}\n"""
                arguments = [{"type": kind, "written": True, "bytes": 4096}]
                shape = {"grid": [1, 1, 1], "block": [256, 1, 1], "shared": 0}
                found.append({"module": module, "name": name, "arguments": arguments} | shape)
        nvrtc.compile_to(folder / module, source, *options)
    return found
