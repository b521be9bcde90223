//! The file format: frozen samples, and a fuzzer for its parser.

use custrata_driver::ErrorKind;
use custrata_storage::disk::inspect;
use proptest::prelude::*;

use super::*;

/// Files made from `docs/disk-format.md` by a separate encoder. Never change them.
macro_rules! fixture {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../fixtures/v1/", $name)))
    };
}
type Fixture = (&'static str, &'static [u8]);
const SQUARES: Fixture = fixture!("b4a9942bd84ff78df787f74c0fe6c5f7-a3e21b9c.object");
const EMPTY: Fixture = fixture!("6c62272e07bb014262b821756295c58d-f677d5e2.object");
/// Has 4 KiB chunks and an extension, as a later writer of version 1 might choose.
const EXTENDED: Fixture = fixture!("ff196b1b5888f2757aae21a087c28efc-4f18c489.object");
const EXTENDED_KEY: &str = "größe/small chunks";

fn squares() -> Vec<u8> {
    (0..100_u32).flat_map(|i| (i * i).to_le_bytes()).collect()
}

fn extended_value() -> Vec<u8> {
    (0..10_000).map(|i| (i % 251) as u8).collect()
}

#[test]
fn version_1_files_open() -> Result<()> {
    let (root, folder) = new_folder()?;
    for (name, bytes) in [SQUARES, EMPTY, EXTENDED] {
        fs::write(root.path().join(name), bytes)?;
    }
    assert_eq!(value(&folder, "squares")?, Some(squares()));
    assert_eq!(value(&folder, "")?, Some(Vec::new()));
    assert_eq!(value(&folder, EXTENDED_KEY)?, Some(extended_value()));

    let objects = inspect::verify(&root)?.objects;
    assert!(objects.iter().all(|object| object.error.is_none()));
    let header = objects[2].header.as_ref().unwrap();
    assert_eq!(
        (&*header.key, header.bytes, header.element_size, &*header.tag),
        ("squares", 400, 4, "u32")
    );
    assert_eq!(
        header.written.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs(),
        1_700_000_000
    );
    Ok(())
}

/// Makes the header's two checksums right again, so that a change reaches the checks behind them.
fn reseal(file: &mut [u8]) {
    let body = crc32fast::hash(&file[64..4096]);
    file[56..60].copy_from_slice(&body.to_le_bytes());
    let fixed = crc32fast::hash(&file[..60]);
    file[60..64].copy_from_slice(&fixed.to_le_bytes());
}

#[test]
fn what_is_written_is_version_1_to_the_byte() -> Result<()> {
    let (root, folder) = new_folder()?;
    let writer = folder.create_persistent(
        "squares",
        400,
        TypeTag { element_size: 4, name: "u32".into() },
    )?;
    writer.write_at(0, &squares())?;
    writer.finish()?;
    let mut written = fs::read(root.path().join(SQUARES.0))?;
    written[24..32].copy_from_slice(&1_700_000_000_u64.to_le_bytes());
    reseal(&mut written);
    assert!(written == SQUARES.1);
    Ok(())
}

#[test]
fn a_header_past_the_limits_is_refused_before_anything_is_allocated() -> Result<()> {
    let (root, folder) = new_folder()?;
    for (at, word, kind, cause) in [
        (8, 0, ErrorKind::Corrupt, "version is 0"),
        (12, 4, ErrorKind::Unsupported, "features 0x4"),
        (20, u32::MAX, ErrorKind::Corrupt, "too many chunks"),
        (20, 1023, ErrorKind::Corrupt, "truncated"),
        (32, 0, ErrorKind::Corrupt, "chunk size"),
        (32, 5000, ErrorKind::Corrupt, "chunk size"),
        (32, 8 << 20, ErrorKind::Corrupt, "chunk size"),
        (40, 65_537, ErrorKind::Corrupt, "too long"),
        (44, u32::MAX, ErrorKind::Corrupt, "too long"),
        (48, u32::MAX, ErrorKind::Corrupt, "too long"),
        (64, u32::MAX, ErrorKind::Corrupt, "UTF-8"),
    ] {
        let mut file = SQUARES.1.to_vec();
        file[at..at + 4].copy_from_slice(&word.to_le_bytes());
        reseal(&mut file);
        fs::write(root.path().join(SQUARES.0), file)?;
        let error = folder.get("squares").unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{at}: {error:?}");
    }
    Ok(())
}

/// Words to overwrite: mostly in the header, and mostly with values at some edge.
fn changes() -> impl Strategy<Value = Vec<(usize, u32)>> {
    let place = prop_oneof![4 => 0..28_usize, 1 => 0..EXTENDED.1.len() / 4];
    let near_power =
        (0..32_u32, -1..=1_i32).prop_map(|(bit, by)| (1_u32 << bit).wrapping_add_signed(by));
    prop::collection::vec((place, prop_oneof![near_power, 0..64_u32, any::<u32>()]), 0..4)
}

proptest! {
    // `PROPTEST_CASES` makes a longer run, and `PROPTEST_RNG_SEED` repeats one.
    #[test]
    fn a_mangled_file_gives_an_error_or_the_right_bytes(
        changes in changes(),
        resealed in prop::bool::weighted(0.7),
        cut in prop::option::weighted(0.1, 0..EXTENDED.1.len()),
    ) {
        let mut file = EXTENDED.1.to_vec();
        for (word, value) in changes {
            file[4 * word..][..4].copy_from_slice(&value.to_le_bytes());
        }
        if resealed {
            reseal(&mut file);
        }
        file.truncate(cut.unwrap_or(usize::MAX));
        let root = folder_in_memory()?;
        fs::write(root.path().join(EXTENDED.0), &file)?;

        let verdict = inspect::verify(&root)?.objects.remove(0).error.map(|error| error.kind());
        match value(&Folder::open(root.path(), Options::default())?, EXTENDED_KEY) {
            Ok(bytes) => {
                // A resealed header may rightly describe a shorter value.
                let bytes = bytes.unwrap();
                prop_assert!(extended_value().starts_with(&bytes) && verdict.is_none());
                prop_assert!(resealed || file == EXTENDED.1);
            }
            Err(error) => {
                prop_assert!(matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unsupported));
                prop_assert_eq!(verdict, Some(error.kind()));
            }
        }
    }
}
