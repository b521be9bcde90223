//! Compiles the C++ shim that throws PyTorch's exceptions.

fn main() {
    const SHIM: &str = "src/allocator/shim.cpp";
    println!("cargo::rerun-if-changed={SHIM}");
    cc::Build::new().cpp(true).std("c++17").file(SHIM).compile("custrata_shim");
}
