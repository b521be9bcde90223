//! `.safetensors` checkpoints as stored objects.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use custrata::storage::ElementType;
use custrata::{ErrorKind, Result, Runtime};
use custrata_testkit::{Gpu, on_both_drivers};
use half::{bf16, f16};
use serde_json::{Map, json};

/// A tensor's name, type, shape and bytes.
pub type Tensor<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::<u8>::new());
    for &(name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&header.len().to_le_bytes()[..], &header, &data].concat()
}

fn shard(name: &str, value: u8) -> Vec<u8> {
    safetensors(&[(name, "U8", &[1], &[value])])
}

fn index(shards: &[(&str, &str)]) -> Vec<u8> {
    let weight_map = Map::from_iter(shards.iter().map(|&(name, file)| (name.into(), file.into())));
    json!({"metadata": {}, "weight_map": weight_map}).to_string().into()
}

/// Each tensor's name and first byte.
fn first_bytes(gpu: &Runtime, path: &Path) -> Result<String> {
    let tensors = gpu.storage().open_safetensors(path)?;
    tensors
        .iter()
        .map(|(name, it)| Ok(format!("{name}{}", it.as_bytes().read_host()?[0])))
        .collect()
}

fn simulated() -> Result<Runtime> {
    Runtime::builder().driver(&custrata_sim::Simulator::new().driver()).build()
}

on_both_drivers!(a_tensor_is_one_object_as_bytes_and_as_its_own_type);
fn a_tensor_is_one_object_as_bytes_and_as_its_own_type(gpu: &Gpu) -> Result<()> {
    let (folder, values) = (tempfile::tempdir()?, [1.0, -2.0, 0.5, 8.0].map(bf16::from_f32));
    let tensors: [Tensor; 3] = [
        ("odd", "F8_E4M3", &[1], &[7]),
        ("weight", "BF16", &[2, 2], bytemuck::cast_slice(&values)),
        ("packed", "F4", &[3, 2], &[1, 2, 3]),
    ];
    fs::write(folder.path().join("any.safetensors"), safetensors(&tensors))?;
    let gpu = Runtime::builder().context(&gpu.context).cache_dir(folder.path()).build()?;
    let (tensors, stream) = (gpu.storage().open_safetensors(folder.path())?, gpu.stream());
    let layouts = Vec::from_iter(tensors.values().map(|it| (it.element_type(), it.shape())));
    let types = [ElementType::F8E4M3, ElementType::U8, ElementType::Bf16];
    assert_eq!(layouts, Vec::from_iter(types.into_iter().zip([&[1][..], &[3, 1], &[2, 2]])));

    let weight = &tensors["weight"];
    let typed = weight.typed::<bf16>()?;
    assert_eq!(stream.download(&typed.read(&stream)?)?, values);
    typed.write_host()?[0] = bf16::ZERO;
    assert_eq!(weight.as_bytes().read_host()?[..3], [0, 0, 0]);
    assert_eq!((typed.len(), weight.typed::<[bf16; 2]>()?.len()), (4, 2));
    assert!(weight.typed::<f16>().is_err() && weight.typed::<[bf16; 3]>().is_err());

    typed.persist("weight")?;
    let (reopened, _) = gpu.storage().open_bytes("weight")?.unwrap();
    assert_eq!([weight.as_bytes(), &reopened].map(|it| it.element_type()), [Some(types[2]); 2]);
    Ok(())
}

#[test]
fn a_hugging_face_cache_opens_by_its_folder_or_its_index() -> Result<()> {
    let (gpu, cache) = (simulated()?, tempfile::tempdir()?);
    let snapshot = cache.path().join("snapshot");
    fs::create_dir(&snapshot)?;
    let with_mark = ["\u{feff}".into(), index(&[("a", "1.safetensors"), ("b", "./2.safetensors")])];
    let files = [
        ("1.safetensors", shard("a", 1)),
        ("2.safetensors", shard("b", 2)),
        ("consolidated.safetensors", shard("c", 3)),
        ("._model.safetensors", vec![0; 9]),
        ("model.safetensors.index.json", with_mark.concat()),
    ];
    for (blob, (name, bytes)) in files.iter().enumerate() {
        fs::write(cache.path().join(blob.to_string()), bytes)?;
        symlink(format!("../{blob}"), snapshot.join(name))?;
    }
    let index = snapshot.join("model.safetensors.index.json");
    assert_eq!([first_bytes(&gpu, &snapshot)?, first_bytes(&gpu, &index)?], ["a1b2"; 2]);
    fs::remove_file(index)?;
    assert_eq!(first_bytes(&gpu, &snapshot)?, "a1b2c3");
    fs::write(snapshot.join("model.safetensors"), shard("d", 4))?;
    assert_eq!(first_bytes(&gpu, &snapshot)?, "d4");
    Ok(())
}

#[test]
fn a_bad_checkpoint_gets_its_cause() -> Result<()> {
    use ErrorKind::{Corrupt, InvalidInput, NotFound};
    const INDEX: &str = "x.safetensors.index.json";
    let (gpu, good) = (simulated()?, shard("a", 1));
    let other = |bytes: &[u8]| ("2.safetensors", bytes.to_vec());
    let cases = [
        (other(b""), InvalidInput, "2.safetensors is not a .safetensors file"),
        (other(b"PK\x03\x04 and so on"), InvalidInput, "is not a .safetensors file"),
        (other(b"version https://git-lfs.github.com/spec/v1"), InvalidInput, "git lfs pull"),
        (other(&good[..20]), Corrupt, "cut short, at 20 of"),
        (other(&good[..good.len() - 1]), Corrupt, "cut short"),
        (other(&[&good[..], b"!"].concat()), Corrupt, "1 bytes after its last tensor"),
        (other(&safetensors(&[("b", "F32", &[2], &[0; 4])])), InvalidInput, "bad header"),
        (other(&safetensors(&[("b", "Q4", &[1], &[0])])), InvalidInput, "Q4"),
        (other(&good), InvalidInput, "\"a\" in \"2.safetensors\" and in another"),
        ((INDEX, b"{}".into()), InvalidInput, "weight_map"),
        ((INDEX, index(&[("b", "1.safetensors")])), InvalidInput, "lacks it"),
        ((INDEX, index(&[("a", "3.safetensors")])), NotFound, "3.safetensors"),
        ((INDEX, index(&[("a", "sub/../../1.safetensors")])), InvalidInput, "outside its folder"),
        ((INDEX, index(&[("a", "/1.safetensors")])), InvalidInput, "outside its folder"),
    ];
    for ((name, bytes), kind, cause) in cases {
        let folder = tempfile::tempdir()?;
        assert_eq!(first_bytes(&gpu, folder.path()).unwrap_err().kind(), NotFound);
        fs::write(folder.path().join("1.safetensors"), &good)?;
        fs::write(folder.path().join(name), bytes)?;
        let error = first_bytes(&gpu, folder.path()).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{cause}: {error:?}");
    }
    Ok(())
}
