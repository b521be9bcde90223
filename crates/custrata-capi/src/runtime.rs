//! Runtimes.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::{Runtime, RuntimeBuilder};

use crate::arguments::{In, Out, Versioned};
use crate::blocks::Blocks;
use crate::handles::{self, HandleType, custrata_runtime};
use crate::status::{Outcome, custrata_status, ffi_boundary, invalid};

/// All the settings of a runtime. Clear it, set `size`, then set what you need. A field left at 0
/// is taken from its environment variable, such as `CUSTRATA_DEVICE_BUDGET`, or has a default.
///
/// For each tier, soft limit <= budget <= pool limit. All are in bytes.
#[repr(C)]
pub struct custrata_options {
    /// `sizeof(custrata_options)`.
    pub size: usize,
    /// The number of the device, whose primary context is used.
    pub device: usize,
    /// The folder of the disk tier, in UTF-8. It is made if missing, and never emptied. A leading
    /// `~` is the home folder.
    pub cache_dir: In<c_char>,
    /// The number of streams, up to 1,024. The default is 4.
    pub streams: usize,
    /// The most that each pool reserves. By default there is no limit.
    pub device_pool_limit: usize,
    pub pinned_pool_limit: usize,
    pub host_pool_limit: usize,
    /// Above these, objects are evicted in the background. By default only when room is needed.
    pub device_soft_limit: usize,
    pub pinned_soft_limit: usize,
    pub host_soft_limit: usize,
    /// The most that objects take. The defaults are 80%, 40% and 30% of the free memory, within
    /// 7/8 of the pool limit, and no quota on the disk.
    pub device_budget: usize,
    pub pinned_budget: usize,
    pub host_budget: usize,
    pub disk_budget: usize,
    /// A value other than 0 turns virtual memory off: the device pool then uses plain allocations.
    pub no_virtual_memory: usize,
    /// Any settings as text, which is read as their variables are: a `name=value` on each line, as
    /// in `"device_budget=80%\nhost_budget=8GiB"`. These win over the fields above.
    pub settings: In<c_char>,
}

// SAFETY: every field is a `usize` or a raw pointer.
unsafe impl Versioned for custrata_options {}

/// Creates a runtime on device 0. The arguments are as in `custrata_options`: 0 gives the default,
/// and `cache_dir` may be null for no disk tier.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_runtime_create(
    cache_dir: In<c_char>,
    streams: usize,
    device_pool_limit: usize,
    pinned_pool_limit: usize,
    host_pool_limit: usize,
    device_soft_limit: usize,
    pinned_soft_limit: usize,
    host_soft_limit: usize,
    runtime: Out<*mut custrata_runtime>,
) -> custrata_status {
    let options = custrata_options {
        size: size_of::<custrata_options>(),
        device: 0,
        cache_dir,
        streams,
        device_pool_limit,
        pinned_pool_limit,
        host_pool_limit,
        device_soft_limit,
        pinned_soft_limit,
        host_soft_limit,
        device_budget: 0,
        pinned_budget: 0,
        host_budget: 0,
        disk_budget: 0,
        no_virtual_memory: 0,
        settings: In::NULL,
    };
    ffi_boundary(|| runtime.fill("runtime", || create(&options)))
}

/// Creates a runtime. Options of an older or a newer header work too, unless they set a field that
/// this library lacks.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_runtime_create_with(
    options: In<custrata_options>,
    runtime: Out<*mut custrata_runtime>,
) -> custrata_status {
    ffi_boundary(|| runtime.fill("runtime", || create(&options.read_versioned("options")?)))
}

/// Waits for all work on the device, then frees the runtime with its streams, memory and objects.
/// It does so even if it reports `CUSTRATA_ERROR_DEVICE_FAULT`.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_runtime_destroy(runtime: *mut custrata_runtime) -> custrata_status {
    ffi_boundary(|| {
        let state = handles::get(runtime)?;
        let gpu = state.gpu.clone();
        // Synchronize first, since nothing tracks which blocks the caller's own work uses.
        match gpu.context().synchronize() {
            Err(error) if !error.ends_all_work() => return Err(error.into()),
            _ => handles::remove(runtime)?,
        }
        handles::remove_children(runtime.addr());
        drop(state);
        Ok(gpu.shutdown()?)
    })
}

pub(crate) struct RuntimeState {
    pub(crate) gpu: Runtime,
    pub(crate) blocks: Blocks,
    /// The handles of the streams that were given out, by the streams' ids.
    pub(crate) streams: Mutex<BTreeMap<u64, usize>>,
}

impl HandleType for custrata_runtime {
    type Value = RuntimeState;
    const NAME: &str = "runtime";
}

/// A stream or an object, with the runtime that owns it.
pub(crate) struct Owned<T> {
    pub(crate) inner: T,
    pub(crate) runtime: Arc<RuntimeState>,
}

fn create(options: &custrata_options) -> Outcome<*mut custrata_runtime> {
    type Setter = fn(RuntimeBuilder, usize) -> RuntimeBuilder;
    macro_rules! settings {
        ($($name:ident)*) => { [$((RuntimeBuilder::$name as Setter, options.$name)),*] };
    }
    let settings = settings! {
        device streams device_pool_limit pinned_pool_limit host_pool_limit device_soft_limit
        pinned_soft_limit host_soft_limit device_budget pinned_budget host_budget disk_budget
    };
    let given = settings.into_iter().filter(|&(_, value)| value != 0);
    let mut builder = given.fold(Runtime::builder(), |builder, (set, value)| set(builder, value));
    builder = builder.virtual_memory((options.no_virtual_memory != 0).then_some(false));
    if !options.cache_dir.is_null() {
        builder = builder.cache_dir(options.cache_dir.text("cache_dir")?);
    }
    let text = if options.settings.is_null() { "" } else { options.settings.text("settings")? };
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let Some((name, value)) = line.split_once('=') else {
            return invalid(format!("`settings` has the line {line:?}; write it as name=value"));
        };
        builder = builder.set(name.trim(), value.trim())?;
    }
    let gpu = builder.driver(handles::driver()?).build()?;
    let state = RuntimeState { gpu, blocks: Blocks::default(), streams: Mutex::default() };
    Ok(handles::add(state, None))
}
