//! What the parser accepts, and how it refuses the rest.

use custrata_ptx::Module;

fn parse(text: &str) -> Result<Module, String> {
    Module::parse(&format!(".version 8.0\n.target sm_90a\n.address_size 64\n{text}"))
        .map_err(|error| error.to_string())
}

const KERNEL: &str = "// .entry not_this(\r\n/* } */
    .shared .align 8 .b8 common[8]; .extern .shared .b8 dynamic[];
    .func helper { .reg .b32 r; ld.shared.b32 r, [common]; ld.shared.b32 r, [dynamic]; }
    .visible .entry k(.param .u32 a, .param .u64 .ptr .global .align 4 b,
        .param .align 16 .b8 c[24], .param .u8 d) .maxntid 64, 2, 1
    { .shared .align 4 .b8 tile[4][4]; .reg .f32 %f<2>; { call helper; } ld.shared.f32 %f1, [tile]; }";

#[test]
fn parameters_and_shared_memory_are_laid_out_as_the_driver_does() {
    let module = parse(KERNEL).unwrap();
    let [kernel] = Vec::from_iter(module.kernels())[..] else { panic!("{module:?}") };
    assert_eq!(kernel.parameters(), [(0, 4), (8, 8), (16, 24), (40, 1)]);
    assert_eq!(
        (module.target(), kernel.static_shared_bytes(), kernel.max_threads()),
        (90, 24, Some(128))
    );
}

#[test]
fn a_kernel_may_be_declared_before_it_is_defined() {
    let worker = ".visible .entry worker(.param .u64 a, .param .u32 b)";
    let text = format!(
        "{worker}; .global .u64 table[1] = {{worker}}; .entry starter(.param .u64 a) {{ ret; }} {worker} {{ ret; }}"
    );
    let module = parse(&text).unwrap();
    let kernels =
        Vec::from_iter(module.kernels().map(|kernel| (kernel.name(), kernel.parameters())));
    assert_eq!(kernels, [("worker", vec![(0, 8), (8, 4)]), ("starter", vec![(0, 8)])]);
}

#[test]
fn variables_have_their_first_values() {
    let text = ".extern .global .u32 other; .global .attribute(.managed) .s16 a[]={-2, 0x102};
        .const .f32 b = 1.0; .global .u64 c[2] = {generic(a) + 2, 3}; .global .align 4 .b8 d[6];
        .global .u8 e[2][2] = {{0xff00(generic(b))}, {1 << 2 | 1}};";
    let module = parse(text).unwrap();
    let variables = module.variables().iter().filter(|it| it.is_in_device_memory());
    let values = variables.map(|it| {
        let mut bytes = vec![0; it.bytes()];
        for (offset, run) in
            module.initial_value(it, |index| Ok::<_, ()>(0x100 * index as u64)).unwrap()
        {
            bytes[offset..][..run.len()].copy_from_slice(&run);
        }
        (it.name(), bytes, it.is_constant())
    });
    let expected = [
        ("a", vec![0xfe, 0xff, 2, 1], false),
        ("b", 1.0_f32.to_le_bytes().into(), true),
        ("c", (3_u128 << 64 | 0x102).to_le_bytes().into(), false),
        ("d", vec![0; 6], false),
        ("e", vec![2, 0, 5, 0], false),
    ];
    assert_eq!(Vec::from_iter(values), expected);
}

#[test]
fn a_kernel_cut_short_is_refused() {
    for len in KERNEL.find(".entry k").unwrap() + 1..KERNEL.len() {
        assert!(parse(&KERNEL[..len]).is_err(), "accepted {len} bytes");
    }
}

#[test]
fn a_refusal_names_the_line_and_the_problem() {
    let cases = [
        (".entry k {\nfrobnicate; }", "line 5: unknown instruction `frobnicate`"),
        (".entry k { .reg .b32 %r<2>;\nmov.b32 %r2, 0;\n}", "line 5: unknown symbol `%r2`"),
        (".entry k { bra inner; { inner: ret; } }", "unknown symbol `inner`"),
        (".entry k { a: a: ret; }", "defined twice"),
        (".entry k {} .entry k {}", "defined twice"),
        (".entry k { ret }", "syntax error"),
        (".global .u32 v[1] = {1, 2};", "too many values"),
        (".global .u33 v;", "unknown type"),
        (".entry k {} /*", "syntax error"),
    ];
    for (text, words) in cases {
        let refusal = parse(text).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}
