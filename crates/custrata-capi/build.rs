//! Linker settings of the shared library.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Background threads outlive a `dlclose`, so their code has to.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcustrata_capi.so,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
