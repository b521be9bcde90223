//! Reports name the right cause, hide no others, and spare correct kernels.

use custrata_driver::{ErrorKind, LaunchConfig, Result, View};
use custrata_sim::{Fault, Simulator, ViolationKind};

use crate::mistakes::gpu;
use crate::{load, run};

/// A module whose kernel `k` has its first parameter in `%p`, and a word in `%w`.
fn module(declarations: &str, parameters: &str, body: &str) -> String {
    format!(
        ".version 8.0 .target sm_70 .address_size 64 {declarations}
        .entry k(.param .u64 p{parameters}) {{
            .reg .u64 %p; .reg .u32 %w; ld.param.u64 %p, [p]; {body} ret;
        }}"
    )
}

#[test]
fn unwritten_reads_that_are_allowed_hide_no_race() -> Result<()> {
    let reads: String = (0..20).map(|i| format!("ld.shared.u32 %w, [s+{}];", 4 * i)).collect();
    let body = format!("{reads} mov.u32 %w, %tid.x; st.global.u32 [%p], %w;");
    let ptx = module(".shared .align 4 .b8 s[80];", "", &body);
    let (gpu, sim) = gpu(Simulator::builder().allow_unwritten_reads());
    run(&gpu, (&ptx, "k"), LaunchConfig::new(1, 64), &[0])?;
    let kinds = Vec::from_iter(sim.take_violations().iter().map(|it| it.kind()));
    assert_eq!(kinds, [ViolationKind::Race]);
    Ok(())
}

#[test]
fn an_end_pointer_may_be_the_start_of_another_buffer() -> Result<()> {
    let body = "ld.global.u32 %w, [%p+-4]; ld.param.u64 %p, [to]; st.global.u32 [%p], %w;";
    let (gpu, sim) = gpu(Simulator::builder());
    let (stream, kernel) =
        load(&gpu, &module("", ", .param .u64 from, .param .u64 to", body), "k")?;
    let mut words = stream.upload(&[1_u32, 2, 3, 4])?;
    let (from, to) = words.split_at_mut(2)?;
    let end = from.as_slice().address() + 8;
    // SAFETY: it reads the last word of `from`, and writes the first of `to`.
    unsafe { stream.launch(&kernel, LaunchConfig::new(1, 1), (end, &from, to)) }?;
    assert_eq!((stream.download(&words)?, sim.take_violations()), (vec![1, 2, 2, 4], vec![]));
    Ok(())
}

#[test]
fn a_loaded_module_has_its_variables_when_the_device_is_full() -> Result<()> {
    let body = "ld.const.u32 %w, [seven]; st.global.u32 [%p], %w;";
    let (gpu, sim) = gpu(Simulator::builder());
    let (stream, kernel) = load(&gpu, &module(".const .u32 seven = 7;", "", body), "k")?;
    let mut word = stream.upload(&[0_u32])?;
    sim.set_foreign_memory(gpu.context.memory_info()?.free_bytes);
    // SAFETY: it writes one word.
    unsafe { stream.launch(&kernel, LaunchConfig::new(1, 1), &mut word) }?;
    assert_eq!(stream.download(&word)?, [7]);
    Ok(())
}

#[test]
fn a_variable_larger_than_the_device_is_refused() -> Result<()> {
    let (gpu, _) = gpu(Simulator::builder().device_memory(64 << 20));
    let ptx = module(".visible .global .b8 huge[134217728];", "", "");
    // SAFETY: it is PTX.
    let module = unsafe { gpu.context.load_module(ptx.as_str()) }?;
    let kind = module.global::<u8>("huge").err().map(|error| error.kind());
    assert_eq!(kind, Some(ErrorKind::OutOfMemory));
    Ok(())
}

#[test]
fn runaway_recursion_with_many_registers_ends_early() {
    let uses: String = (0..1000).map(|i| format!("mov.u32 %r{i}, %tid.x;")).collect();
    let sum: String = (1..1000).map(|i| format!("add.u32 %r0, %r0, %r{i};")).collect();
    let function = format!(".func f() {{ .reg .u32 %r<1000>; {uses} call f; {sum} ret; }}");
    let (gpu, sim) = gpu(Simulator::builder());
    let ptx = module(&function, "", "call f;");
    let error = run(&gpu, (&ptx, "k"), LaunchConfig::new(1, 32), &[0]).unwrap_err().to_string();
    let depth = error.split("overflows its stack, ").nth(1).and_then(|it| it.split(' ').next());
    assert!(depth.is_some_and(|depth| depth.parse::<u32>().unwrap() < 100), "{error}");
    assert_eq!(sim.take_violations().len(), 1);
}

#[test]
fn a_report_that_the_kernel_went_on_from_is_not_the_cause_of_its_fault() -> Result<()> {
    let (gpu, sim) = gpu(Simulator::builder());
    sim.register_kernel("k", |k| {
        let word = k.arg(0)?;
        k.read::<u32>(word, 1).and(Err(Fault::TRAP))
    });
    let (stream, kernel) = load(&gpu, &module("", "", ""), "k")?;
    let unwritten = stream.alloc::<u32>(1)?;
    // SAFETY: it reads one word.
    let launched = unsafe { stream.launch(&kernel, LaunchConfig::new(1, 1), &unwritten) };
    let error = launched.and_then(|()| stream.synchronize()).unwrap_err().to_string();
    assert!(error.contains("faulted"), "{error}");
    assert_eq!(sim.take_violations()[0].kind(), ViolationKind::UnwrittenRead);
    Ok(())
}
