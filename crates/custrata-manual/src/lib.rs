//! Makes doctests of the code in the README and the manual.

#[cfg(doctest)]
macro_rules! pages {
    ($($module:ident $path:literal)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        mod $module {}
    )*};
}

#[cfg(doctest)]
pages! {
    readme "README.md"
    arrays "docs/arrays.md"
    completion "docs/async.md"
    compression "docs/compression.md"
    contexts "docs/contexts.md"
    devices "docs/devices.md"
    disk_format "docs/disk-format.md"
    graphs "docs/graphs.md"
    guide "docs/guide.md"
    instances "docs/instances.md"
    interop "docs/interop.md"
    interpreter "docs/interpreter.md"
    migrating "docs/migrating.md"
    profiling "docs/profiling.md"
    kernels "docs/kernels.md"
    memory "docs/memory.md"
    pools "docs/pools.md"
    runtime "docs/runtime.md"
    simulator "docs/simulator.md"
    storage "docs/storage.md"
    transfers "docs/transfers.md"
}
