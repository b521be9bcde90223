//! Linker settings of the shared library.

use std::env;

fn main() {
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // An installed library has a versioned name. One that is used where cargo leaves it cannot,
        // as no file there has that name.
        let soname = env::var("CAPI_SONAME").unwrap_or_else(|_| "libcustrata_capi.so".to_owned());
        // Background threads outlive a `dlclose`, so their code has to.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname},-z,nodelete");
    }
    println!("cargo::rerun-if-env-changed=CAPI_SONAME");
}
