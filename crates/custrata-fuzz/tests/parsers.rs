//! The fuzzers' seeds, and what each parser costs below and past its limits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use custrata::{KIB, MIB, Result};
use custrata_fuzz::{
    TARGETS, Target, disk_object, image, npy, parameters, safetensors, shard_index, size, trace,
};
use rustix::time::{ClockId, clock_gettime};

/// A thread that holds more than this is refused memory, which ends the tests.
const MEMORY_CAP: usize = 256 * MIB;

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
    static PEAK: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if HELD.get().saturating_add(layout.size()) > MEMORY_CAP {
            return std::ptr::null_mut();
        }
        HELD.set(HELD.get() + layout.size());
        PEAK.set(PEAK.get().max(HELD.get()));
        // SAFETY: by the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get().saturating_sub(layout.size()));
        // SAFETY: by the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The thread's CPU time, which does not depend on what else the machine does.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

struct Cost {
    outcome: Result<()>,
    time: Duration,
    bytes: usize,
}

fn cost(target: Target, input: &[u8]) -> Cost {
    let (start, held) = (processor_time(), HELD.get());
    PEAK.set(held);
    let outcome = target(input);
    Cost { outcome, time: processor_time() - start, bytes: PEAK.get() - held }
}

fn seed(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name)).unwrap()
}

#[test]
fn each_seed_is_accepted_or_refused_as_its_name_says() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    for (name, target) in TARGETS {
        assert!(package.join(format!("fuzz/fuzz_targets/{name}.rs")).exists());
        for file in fs::read_dir(package.join("seeds").join(name)).unwrap().map(Result::unwrap) {
            let is_bad = file.file_name().to_string_lossy().starts_with("bad-");
            let outcome = target(&fs::read(file.path()).unwrap());
            assert_eq!(outcome.is_err(), is_bad, "{:?}: {outcome:?}", file.path());
        }
    }
}

/// A little of what the fuzzer does. The target itself asserts that nothing panics.
#[test]
fn a_kernel_with_one_word_changed_runs_or_is_refused() {
    let text = String::from_utf8(seed("ptx/kernel")).unwrap();
    let words: Vec<_> = text.split_inclusive([' ', '.', ',', ';', '[', ']', '+']).collect();
    let runs = (0..4 * words.len()).filter(|round| {
        let (mut changed, place) = (words.clone(), round / 4);
        let end = &words[place][words[place].len() - 1..];
        let others = ["", "-1", "4294967295", words[(round * 37) % words.len()]];
        let word =
            others[round % 4].trim_end_matches([' ', '.', ',', ';', '[', ']', '+']).to_owned()
                + end;
        changed[place] = &word;
        custrata_fuzz::ptx(changed.concat().as_bytes()).is_ok()
    });
    assert!((50..3 * words.len()).contains(&runs.count()));
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

fn ptx(count: usize, line: impl Fn(usize) -> String) -> Vec<u8> {
    format!(".version 8.0 .target sm_70\n{}.entry k() {{}}", lines(count, line)).into()
}

fn fatbin(entries: &[u8]) -> Vec<u8> {
    [&0x0010_0001_ba55_ed50_u64.to_le_bytes(), &entries.len().to_le_bytes(), entries].concat()
}

fn fatbin_entry(image: &[u8]) -> Vec<u8> {
    [&(24_u64 << 32).to_le_bytes(), &image.len().to_le_bytes(), &[0; 8], image].concat()
}

/// A cubin for sm_90 with `count` variables that share one name and one value, each `len` long.
fn cubin(count: usize, len: usize) -> Vec<u8> {
    let names = b"\0.symtab\0.strtab\0.nv.global.init\0";
    let symbol = [[0, 0, 0, 0, 1, 0, 3, 0], [0; 8], len.to_le_bytes()].concat();
    let (symbols, text) = (symbol.repeat(count), [vec![b'v'; len], vec![0]].concat());
    let (mut image, mut table) = (b"\x7fELF\x02\x01\x01".to_vec(), Vec::new());
    image.resize(64, 0);
    // Each section's name, type and link. Section 0 is the null section.
    let sections = [
        (0, 0, 0, &[][..]),
        (1, 2, 2, &symbols),
        (9, 3, 0, &text),
        (17, 1, 0, &text),
        (0, 3, 0, names),
    ];
    for (name, kind, link, bytes) in sections {
        let header = [name | kind << 32, 0, 0, image.len(), bytes.len(), link, 0, 0];
        table.extend(header.map(usize::to_le_bytes));
        image.extend(bytes);
    }
    let start = image.len().to_le_bytes();
    image[40..48].copy_from_slice(&start);
    (image[18], image[48], image[58], image[60], image[62]) = (190, 90, 64, 5, 4);
    [image, table.concat()].concat()
}

/// A cubin with `count` sections, each a kernel's and all with the same `len` bytes.
fn overlapping_sections(count: u16, len: usize) -> Vec<u8> {
    let mut image = cubin(0, 0)[..64].to_vec();
    image.extend(b".nv.info.k");
    image.resize(64 + len, 0);
    image[40..48].copy_from_slice(&(64 + len).to_le_bytes());
    image[60..62].copy_from_slice(&count.to_le_bytes());
    image[62] = 1;
    let header = [0, 0, 0, 64, len, 0, 0, 0].map(usize::to_le_bytes).concat();
    [image, header.repeat(count.into())].concat()
}

fn matrix(header: &str, values: usize) -> Vec<u8> {
    let start = [&b"\x93NUMPY\x02\0"[..], &(header.len() as u32).to_le_bytes(), header.as_bytes()];
    [start.concat(), vec![0; 4 * values]].concat()
}

fn matrix_header(by_columns: &str, rows: usize, columns: usize) -> String {
    format!("{{'descr': '<f4', 'fortran_order': {by_columns}, 'shape': ({rows}, {columns})}}")
}

/// A `.safetensors` file of so many tensors of 256 bytes.
fn checkpoint(count: usize) -> Vec<u8> {
    let entry = |i| {
        let offsets = [256 * i, 256 * (i + 1)];
        format!(r#""t{i}":{{"dtype":"U8","shape":[256],"data_offsets":{offsets:?}}}"#)
    };
    let header = format!("{{{}}}", Vec::from_iter((0..count).map(entry)).join(","));
    [&header.len().to_le_bytes()[..], header.as_bytes(), &vec![0; 256 * count]].concat()
}

/// An object of zeros, in so many chunks of 4 KiB.
fn object(chunks: usize) -> Vec<u8> {
    let mut file = seed("disk_object/squares")[..64 + "squaresu32".len()].to_vec();
    file[16..24].copy_from_slice(&(4 * KIB * chunks).to_le_bytes());
    file[32..36].copy_from_slice(&4096_u32.to_le_bytes());
    file.extend(crc32fast::hash(&[0; 4 * KIB]).to_le_bytes().repeat(chunks));
    file.resize(file.len().next_multiple_of(4 * KIB) + 4 * KIB * chunks, 0);
    file
}

#[test]
fn time_and_memory_are_linear_below_the_limits() {
    type Input = fn(usize) -> Vec<u8>;
    let cases: [(&str, Target, Input); _] = [
        ("chunks", disk_object, |n| object(n / 4)),
        ("kernels", image, |n| ptx(n, |i| format!(".entry k{i}(.param .u64 a) {{}}"))),
        ("variables", image, |n| ptx(n, |i| format!(".global .u64 v{i} = 1;"))),
        ("calls", image, |n| ptx(n, |i| format!(".extern .func f{i}; .func f{i} {{}}"))),
        ("instructions", image, |n| {
            let body =
                lines(n, |i| format!("l{i}: @%p bra l{}; add.u32 %r{i}, %r{i}, {i};", n - 1 - i));
            ptx(1, |_| format!(".func f {{ .reg .pred %p; .reg .b32 %r<4000000000>; {body} }}"))
        }),
        ("symbols", image, |n| cubin(n, 8)),
        ("entries", image, |n| {
            fatbin(&[fatbin_entry(b"no").repeat(n), fatbin_entry(&ptx(0, |_| "".into()))].concat())
        }),
        ("signatures", parameters, |n| ptx(n, |i| format!(".entry k{i}(.param .u8 a) {{}}"))),
        ("rows", npy, |n| matrix(&matrix_header("False", n, 8), 8 * n)),
        ("columns", npy, |n| matrix(&matrix_header("True", 8, n), 8 * n)),
        ("tensors", safetensors, checkpoint),
        ("spaces", size, |n| format!("{}1", " ".repeat(16 * n)).into()),
        ("labels", trace, |n| lines(n, |i| format!("+1 s{} #\\u{{{i}\\\n-{i}", i % 4096)).into()),
        ("streams", trace, |n| lines(n, |i| format!("+1000000 s{i}")).into()),
        ("escapes", trace, |n| format!("+1 #{}", "\\u{".repeat(n)).into()),
        ("pointers", trace, |n| {
            ("Action,Pointer,Size\n".to_owned() + &lines(n, |i| format!("allocate,1{i},8"))).into()
        }),
    ];
    for (name, target, input) in cases {
        let (small, large) = (input(500), input(8000));
        let (before, after) = (cost(target, &small), cost(target, &large));
        assert!(after.outcome.is_ok(), "{name}: {:?}", after.outcome);
        // 16 times the input would take 256 times as long, were it quadratic.
        let most = 48 * before.time + Duration::from_millis(20);
        assert!(after.time < most, "{name}: {:?}, then {:?}", before.time, after.time);
        assert!(after.bytes < 48 * large.len(), "{name}: {} for {}", after.bytes, large.len());
    }
}

#[test]
fn what_is_past_a_limit_is_refused_without_being_read() {
    let with_word = |at: usize, word: u32| {
        let mut file = seed("disk_object/squares");
        file[at..at + 4].copy_from_slice(&word.to_le_bytes());
        file
    };
    let nested = (0..5000).fold(ptx(0, |_| "".into()), |inner, _| fatbin(&fatbin_entry(&inner)));
    let long_header = matrix_header("False", 1, 1) + &" ".repeat(16 * MIB);
    let cases: [(Target, Vec<u8>, &str); _] = [
        (disk_object, with_word(20, u32::MAX), "too many chunks"),
        (disk_object, with_word(20, 1023), "truncated"),
        (disk_object, with_word(32, 1 << 31), "chunk size"),
        (disk_object, with_word(40, u32::MAX), "too long"),
        (image, nested, "nested"),
        (image, ptx(1, |_| format!(".func f {}", "{".repeat(MIB))), "nested"),
        (image, ptx(1, |_| format!(".global .u32 v = {};", "(".repeat(MIB))), "nested"),
        (image, cubin(10_000, 200 * KIB), "damaged"),
        (image, [&fatbin(&[])[..8], &[0x7f; 8]].concat(), "cut short"),
        (npy, matrix(&long_header, 1), "too long"),
        (npy, matrix(&matrix_header("False", 1 << 24, 1 << 24), 1), "cut short"),
        (npy, matrix(&matrix_header("False", 1 << 40, 1 << 40), 1), "bad shape"),
        (npy, matrix(&format!("{{'shape': {}}}", "(".repeat(5000)), 1), "bad shape"),
        (safetensors, u64::MAX.to_le_bytes().into(), "not a .safetensors file"),
        (safetensors, 100_000_000_u64.to_le_bytes().into(), "cut short"),
        (shard_index, format!(r#"{{"weight_map":{}"#, "[".repeat(MIB)).into(), "not an index"),
        (parameters, overlapping_sections(10_000, 200 * KIB), "no signature"),
        (size, vec![b'1'; MIB], "not a size"),
        (size, "8192PiB".into(), "too large"),
        (trace, vec![b'+'; 64 * MIB], "longer than 65536"),
        (trace, "+200000000000000\n".repeat(MIB).into(), "256 TiB"),
    ];
    for (target, input, words) in cases {
        let Cost { outcome, time, bytes } = cost(target, &input);
        assert!(outcome.as_ref().is_err_and(|it| it.to_string().contains(words)), "{outcome:?}");
        assert!(time < Duration::from_secs(2) && bytes < 16 * MIB, "{words}: {time:?}, {bytes}");
    }
}
