//! A fuzz target for each parser. A target returns `Err` if the parser refuses the bytes, and
//! panics if what the parser accepts breaks an invariant. `fuzz/` wraps the targets for cargo-fuzz,
//! and `seeds/` holds their first inputs.

use std::fs::{self, File};
use std::path::Path;
use std::time::UNIX_EPOCH;

use custrata::pool::{DevicePool, PinnedPool};
use custrata::sim::Simulator;
use custrata::storage::disk::{Folder, Options};
use custrata::storage::{Storage, StoredTensor, inspect};
use custrata::{Device, Error, ErrorKind, JitOptions, LaunchConfig, Result};
use tempfile::TempDir;

/// A fuzz target, which takes any bytes.
pub type Target = fn(&[u8]) -> Result<()>;

/// Each target with its name, which is also that of its program and its folder of seeds.
pub const TARGETS: [(&str, Target); 10] = [
    ("disk_object", disk_object),
    ("image", image),
    ("npy", npy),
    ("packed", packed),
    ("parameters", parameters),
    ("ptx", ptx),
    ("safetensors", safetensors),
    ("shard_index", shard_index),
    ("size", size),
    ("trace", trace),
];

fn folder_with(name: &str, bytes: &[u8]) -> TempDir {
    let folder = TempDir::new_in("/dev/shm").unwrap();
    add_file(&folder, name, bytes);
    folder
}

fn add_file(folder: &TempDir, name: &str, bytes: &[u8]) {
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    // The storage waits for the file clock to tick before it opens a file that was just modified.
    File::open(path).unwrap().set_modified(UNIX_EPOCH).unwrap();
}

/// Gives a header the checksums that its other bytes call for, which no fuzzer would find.
fn reseal(file: &mut [u8]) -> Option<()> {
    let word = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let chunks = word(16)?.div_ceil(word(32)?.max(1));
    let end = (64 + word(40)? + word(44)? + word(48)? + 4 * chunks).next_multiple_of(4096);
    let body = crc32fast::hash(file.get(64..end.min(file.len()))?);
    file[56..60].copy_from_slice(&body.to_le_bytes());
    let fixed = crc32fast::hash(&file[..60]);
    file[60..64].copy_from_slice(&fixed.to_le_bytes());
    Some(())
}

/// The file of the persistent object `squares`.
pub fn disk_object(bytes: &[u8]) -> Result<()> {
    let mut bytes = bytes.to_vec();
    // The reserved field lets some inputs keep their wrong checksums.
    if bytes.get(52) == Some(&0) {
        reseal(&mut bytes);
    }
    let root = folder_with("b4a9942bd84ff78df787f74c0fe6c5f7-a3e21b9c.object", &bytes);
    let folder = Folder::open(root.path(), Options::default()).unwrap();
    let outcome = folder.get("squares").and_then(|blob| {
        let blob = blob.expect("the file is there");
        assert!(blob.len() < bytes.len());
        blob.read_at(0, &mut vec![0; blob.len()])
    });
    let verified = inspect::verify(&root).unwrap();
    assert_eq!(verified.objects[0].error.is_none(), outcome.is_ok());
    outcome.inspect_err(|error| {
        assert!(matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unsupported), "{error:?}");
    })
}

/// Packed bytes, through the CPU decoder. What they give must come back from being packed again.
pub fn packed(bytes: &[u8]) -> Result<()> {
    use custrata_codec::Element::{Bf16, F16, F32, F64, I16, I64, U8, U32, Unknown};
    // The low bytes of the length in the header, which allow for eight blocks.
    let len = bytes.get(8..10).map_or(0, |len| u16::from_le_bytes([len[0], len[1]]));
    let mut raw = vec![0; len.into()];
    custrata_codec::decode(bytes, &mut raw)
        .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Corrupt))?;
    let element = [Unknown, U8, I16, U32, I64, F16, Bf16, F32, F64][usize::from(bytes[4])];
    if let Some(plan) = custrata_codec::plan(&raw, element) {
        let (mut packed, mut again) = (vec![0; plan.packed_len()], vec![0; raw.len()]);
        custrata_codec::encode(plan, &raw, &mut packed).unwrap();
        custrata_codec::decode(&packed, &mut again).unwrap();
        assert!(again == raw);
    }
    Ok(())
}

/// PTX, a cubin or a fatbin, through the library's checks and the simulator's reader.
pub fn image(bytes: &[u8]) -> Result<()> {
    let sim = Simulator::builder().device_memory(64 << 20).build();
    let context = Device::new(&sim.driver(), 0)?.primary_context()?;
    // SAFETY: the simulator trusts nothing of an image but its length, which the library checks.
    let (loaded, linked) =
        unsafe { (context.load_module(bytes), context.link([("it", bytes)], &JitOptions::new())) };
    let used = loaded.map(|module| {
        // The seeds have a kernel `k` and a variable `v`.
        let outcomes = [module.function("k").map(drop), module.global::<u8>("v").map(drop)];
        outcomes.into_iter().for_each(no_simulator_panic);
    });
    no_simulator_panic(linked.and_then(|linked| linked.load(&context)).map(drop));
    no_simulator_panic(used.clone());
    used
}

/// PTX, through the parser and then the interpreter. The kernel `k` is run if it takes one pointer.
pub fn ptx(bytes: &[u8]) -> Result<()> {
    let sim = Simulator::builder().device_memory(64 << 20).step_limit(5000).build();
    let stream = Device::new(&sim.driver(), 0)?.new_stream()?;
    // SAFETY: the simulator trusts nothing of an image but its length, and checks every access.
    let (module, mut buffer) =
        (unsafe { stream.context().load_module(bytes) }?, stream.zeros::<u8>(4096)?);
    let shape = LaunchConfig::new(2, 40).shared_bytes(256);
    // SAFETY: as above.
    let outcome = unsafe { stream.launch(&module.function("k")?, shape, &mut buffer) };
    let outcome = outcome.and_then(|()| stream.synchronize());
    assert!(
        !outcome.as_ref().is_err_and(|error| error.to_string().ends_with("panicked")),
        "{outcome:?}"
    );
    no_simulator_panic(outcome.clone());
    outcome
}

/// A panic in the simulator comes out as the driver's own failure.
fn no_simulator_panic(outcome: Result<()>) {
    assert!(!outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Driver), "{outcome:?}");
}

/// PTX or a cubin, as the library reads the kernel `k` where the driver cannot describe it.
pub fn parameters(bytes: &[u8]) -> Result<()> {
    let sizes = custrata::plumbing::declared_parameter_sizes(bytes, "k")?;
    sizes.map(drop).ok_or_else(|| Error::new(ErrorKind::NotFound, "no signature"))
}

fn storage() -> Result<Storage> {
    let context = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
    Storage::builder(&DevicePool::new(&context)?, &PinnedPool::new(&context)?).build()
}

/// The tensor's bytes, which must be as many as its shape says.
fn bytes_of(tensor: &StoredTensor) -> Vec<u8> {
    let (bytes, shape) = (tensor.as_bytes().read_host().unwrap(), tensor.shape());
    let len: usize = if shape.contains(&0) { 0 } else { shape.iter().product() };
    assert_eq!(bytes.len(), len * tensor.element_type().size());
    bytes.to_vec()
}

/// A NumPy array, whole and in parts.
pub fn npy(bytes: &[u8]) -> Result<()> {
    let (storage, folder) = (storage()?, folder_with("it.npy", bytes));
    let read = |part_size| -> Result<Vec<u8>> {
        let parts = storage.open_npy(folder.path().join("it.npy"), part_size)?;
        Ok(parts.iter().flat_map(bytes_of).collect())
    };
    let whole = read(usize::MAX)?;
    assert!(whole.len() < bytes.len() && whole == read(whole.len() / 3).unwrap());
    Ok(())
}

/// One file of a checkpoint.
pub fn safetensors(bytes: &[u8]) -> Result<()> {
    let folder = folder_with("it.safetensors", bytes);
    let tensors = storage()?.open_safetensors(&folder)?;
    assert!(tensors.values().map(|tensor| bytes_of(tensor).len()).sum::<usize>() < bytes.len());
    Ok(())
}

/// The index of a folder whose one shard, `s`, has the tensors `a` and `b`.
pub fn shard_index(bytes: &[u8]) -> Result<()> {
    let folder = folder_with("model.safetensors.index.json", bytes);
    add_file(&folder, "s", include_bytes!("../seeds/safetensors/two"));
    let tensors = storage()?.open_safetensors(&folder)?;
    assert!(tensors.iter().all(|(name, it)| "ab".contains(name) && bytes_of(it).len() == 4));
    Ok(())
}

/// A size, such as `512MiB`.
pub fn size(bytes: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(bytes);
    let size = custrata::parse_size(&text)?;
    assert_eq!(custrata::parse_size(&text.to_ascii_lowercase()).unwrap(), size);
    assert_eq!(custrata::parse_size(&size.to_string()).unwrap(), size);
    Ok(())
}

/// A memory trace, ours or RMM's.
pub fn trace(bytes: &[u8]) -> Result<()> {
    let trace = custrata_cli::Trace::from_reader(bytes, Path::new("fuzz"))?;
    let (mut is_live, mut live, mut peak) = (vec![false; trace.blocks.len()], 0, 0);
    for event in &trace.events {
        let (index, block) = (event.block as usize, &trace.blocks[event.block as usize]);
        assert_ne!(std::mem::replace(&mut is_live[index], event.allocates), event.allocates);
        assert!(usize::from(event.stream) < trace.streams.texts.len());
        assert!((block.label as usize) < trace.labels.texts.len());
        live = if event.allocates { live + block.bytes } else { live - block.bytes };
        peak = peak.max(live);
    }
    assert_eq!(peak, trace.peak_live_bytes);
    Ok(())
}
