//! CUDA C++ compiled at run time, by a real NVRTC for both drivers.

use std::io::Write;
use std::process::{Command, Stdio};
use std::ptr;

use custrata_driver::sys::{CUdevice_attribute, Version};
use custrata_driver::{
    CompileError, CudaSource, ErrorKind, JitOptions, LaunchConfig, Nvrtc, Result,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, child_process, child_role, on_both_drivers, simulate};

use super::{check_basic, load, refused};

/// Where `cargo xtask codegen` leaves one.
const FETCHED: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../target/cuda-toolkit/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
);
const EMPTY: &str = "extern \"C\" __global__ void nothing() {}";

/// Where there is none, it says that the test is skipped.
fn compiler() -> Option<Nvrtc> {
    // SAFETY: the file is NVIDIA's, if it is there.
    let found = Nvrtc::load().or_else(|error| unsafe { Nvrtc::load_from(FETCHED) }.or(Err(error)));
    found.inspect_err(|error| eprintln!("skipped: {error}")).ok()
}

on_both_drivers!(source_compiles_to_a_cubin_that_runs);
fn source_compiles_to_a_cubin_that_runs(gpu: &Gpu) -> Result<()> {
    let Some(nvrtc) = compiler() else { return Ok(()) };
    let text = format!("\u{feff}{}", include_str!("basic.cu").replace('\n', "\r\n"));
    let compiled = nvrtc.compile(text, gpu.device())?;
    assert_eq!(compiled.as_ref()[..4], *b"\x7fELF");
    // A cubin has no PTX to interpret.
    gpu.sim.iter().for_each(|sim| {
        sim.register_kernel("narrow", |k| k.arg(0).and_then(|out| k.write(out, &[k.block()[0]])));
    });
    check_basic(gpu, &load(gpu, &compiled)?)
}

on_both_drivers!(templates_are_found_by_their_cpp_names);
fn templates_are_found_by_their_cpp_names(gpu: &Gpu) -> Result<()> {
    let Some(nvrtc) = compiler() else { return Ok(()) };
    let text = "#include \"base.h\"\nnamespace n { __device__ int total = BASE + EXTRA; }\n\
                template <class T> __global__ void set(T* out, T to) { *out = to + n::total; }";
    let source = CudaSource::new(text).header("base.h", "#define BASE 40").option("-DEXTRA=2");
    let source = source.expose("set<short>").expose("&n::total");
    let module = nvrtc.compile(source, gpu.device())?.load(&gpu.context)?;
    assert_eq!(module.function("set<short>")?.parameter_sizes(), Some(&[8, 2][..]));
    // Asking past the last parameter is an error, which compute-sanitizer would report.
    assert!(gpu.sim.as_ref().is_none_or(|sim| sim.calls_to("cuFuncGetParamInfo") == 2));
    assert_eq!(gpu.stream()?.download(&module.global::<i32>("&n::total")?)?, [42]);
    refused(module.function("set<long>"), ErrorKind::NotFound, "set<long>");
    Ok(())
}

on_both_drivers!(relocatable_cubins_link);
fn relocatable_cubins_link(gpu: &Gpu) -> Result<()> {
    let (Some(nvrtc), stream) = (compiler(), gpu.stream()?) else { return Ok(()) };
    // A cubin has no PTX to interpret.
    gpu.sim.iter().for_each(|sim| {
        sim.register_kernel("call_triple", |k| {
            k.arg(0).and_then(|at| k.update::<u32>(at, 1, |word| word[0] *= 3))
        });
    });
    let compile = |text| nvrtc.compile(CudaSource::new(text).option("-rdc=true"), gpu.device());
    let (caller, callee) =
        (compile(include_str!("caller.cu"))?, compile(include_str!("callee.cu"))?);
    // SAFETY: NVRTC made both.
    let linked =
        unsafe { gpu.context.link([("caller", caller), ("callee", callee)], &JitOptions::new()) }?;
    let function = linked.load(&gpu.context)?.function("call_triple")?;
    let mut value = stream.upload(&[5_u32])?;
    // SAFETY: the kernel touches one word.
    unsafe { stream.launch(&function, LaunchConfig::new(1, 1), &mut value) }?;
    assert_eq!(stream.download(&value)?, [15]);
    Ok(())
}

on_both_drivers!(only_the_same_source_and_options_are_cached);
fn only_the_same_source_and_options_are_cached(gpu: &Gpu) -> Result<()> {
    let Some(nvrtc) = compiler() else { return Ok(()) };
    let compile = |option| nvrtc.compile(CudaSource::new(EMPTY).option(option), gpu.device());
    let (first, again, other) = (compile("-DA")?, compile("-DA")?, compile("-arch=sm_80")?);
    assert!(ptr::eq(first.as_ref(), again.as_ref()) && !ptr::eq(first.as_ref(), other.as_ref()));
    if gpu
        .device()
        .raw_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        != 8
    {
        refused(other.load(&gpu.context), ErrorKind::Unsupported, "build it for this GPU");
    }
    Ok(())
}

on_both_drivers!(a_changed_header_on_disk_is_compiled_again);
fn a_changed_header_on_disk_is_compiled_again(gpu: &Gpu) -> Result<()> {
    let (Some(nvrtc), folder) = (compiler(), tempfile::tempdir()?) else { return Ok(()) };
    let source = CudaSource::new("#include \"n.h\"\n__device__ int n = N;").expose("&n");
    let source = source.option(format!("-I{}", folder.path().display()));
    for n in [1, 2] {
        std::fs::write(folder.path().join("n.h"), format!("#define N {n}"))?;
        let compile = || nvrtc.compile(source.clone(), gpu.device());
        let (first, again) = (compile()?, compile()?);
        assert!(ptr::eq(first.as_ref(), again.as_ref()));
        assert_eq!(gpu.stream()?.download(&first.load(&gpu.context)?.global::<i32>("&n")?)?, [n]);
    }
    Ok(())
}

on_both_drivers!(a_failed_compilation_carries_the_log);
fn a_failed_compilation_carries_the_log(gpu: &Gpu) -> Result<()> {
    let Some(nvrtc) = compiler() else { return Ok(()) };
    let compile = |source: CudaSource| nvrtc.compile(source, gpu.device());
    let wrong = CudaSource::new("\n__global__ void k() { missing(); }").file_name("wrong.cu");
    let error = refused(compile(wrong), ErrorKind::InvalidInput, "\"missing\" is undefined");
    assert!(error.detail::<CompileError>().unwrap().log.contains("wrong.cu(2)"), "{error:?}");
    refused(compile(CudaSource::new(EMPTY).option("--nope")), ErrorKind::InvalidInput, "--nope");
    refused(compile(CudaSource::new("a\0b")), ErrorKind::InvalidInput, "NUL at byte 1");
    let warned = compile(CudaSource::new("__global__ void k() { int unused; }"))?;
    assert!(warned.log().contains("unused"), "{:?}", warned.log());
    Ok(())
}

#[test]
fn a_device_newer_than_the_compiler_gets_ptx() {
    let Some(nvrtc) = compiler() else { return };
    let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    simulate(Simulator::builder().attribute(major.0, 25), |gpu| {
        let compiled = nvrtc.compile(EMPTY, gpu.device())?;
        assert!(String::from_utf8_lossy(compiled.as_ref()).contains(".entry nothing"));
        compiled.load(&gpu.context)?.function("nothing").map(drop)
    });
}

#[test]
fn the_environment_names_the_only_library_tried() {
    let Some(library) = child_role() else {
        for library in ["/absent/libnvrtc.so", "libm.so.6", FETCHED] {
            let output = child_process(library).env("CUSTRATA_NVRTC", library).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        return;
    };
    simulate(Simulator::builder(), |gpu| {
        let module = gpu.context.compile(EMPTY);
        if std::path::Path::new(&library).exists() {
            return module?.function("nothing").map(drop);
        }
        let message = refused(module, ErrorKind::Unsupported, &library).to_string();
        assert!(message.contains("CUSTRATA_NVRTC") && message.lines().count() == 2, "{message}");
        Ok(())
    });
}

/// A library that knows one architecture, and whose every result has a kernel named for `MAJOR`.
const STAND_IN: &str = r#"
    #include <stdio.h>
    int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = 0; return 0; }
    int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
    int nvrtcGetSupportedArchs(int *all) { *all = MAJOR == 13 ? 75 : 50; return 0; }
    #define PTX ".version 8.0 .target sm_50 .entry by_%d() { ret; }", MAJOR
    int nvrtcGetPTXSize(void *program, size_t *size) { *size = snprintf(0, 0, PTX) + 1; return 0; }
    int nvrtcGetPTX(void *program, char *text) { sprintf(text, PTX); return 0; }
    #define NOTHING(name) int nvrtc##name(void) { return 0; }
    NOTHING(CreateProgram) NOTHING(DestroyProgram) NOTHING(AddNameExpression)
    NOTHING(CompileProgram) NOTHING(GetLoweredName) NOTHING(GetProgramLogSize)
    NOTHING(GetProgramLog) NOTHING(GetCUBINSize) NOTHING(GetCUBIN)
"#;

#[test]
fn a_driver_or_a_gpu_that_is_too_old_for_release_13_gets_12() {
    let Some(role) = child_role() else {
        let home = tempfile::tempdir().unwrap();
        let library = |major| home.path().join(format!("lib/libnvrtc.so.{major}"));
        std::fs::create_dir(home.path().join("lib")).unwrap();
        for major in [12, 13] {
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", "-xc", "-", &format!("-DMAJOR={major}"), "-o"]);
            let mut cc = cc.arg(library(major)).stdin(Stdio::piped()).spawn().unwrap();
            cc.stdin.take().unwrap().write_all(STAND_IN.as_bytes()).unwrap();
            assert!(cc.wait().unwrap().success());
        }
        for (role, only) in [("both", "".into()), ("only 13", library(13))] {
            let mut child = child_process(role);
            let output = child.env("CUDA_HOME", home.path()).env("CUSTRATA_NVRTC", only).output();
            assert!(output.as_ref().unwrap().status.success(), "{output:?}");
        }
        return;
    };
    let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    for (machine, kernel) in [
        (Simulator::builder(), "by_13"),
        (Simulator::builder().version(Version::new(12, 8)), "by_12"),
        (Simulator::builder().attribute(major.0, 7), "by_12"),
    ] {
        simulate(machine, |gpu| {
            let in_two_steps = || Nvrtc::load()?.compile(EMPTY, gpu.device())?.load(&gpu.context);
            for module in [gpu.context.compile(EMPTY), in_two_steps()] {
                if role == "only 13" && kernel == "by_12" {
                    refused(module, ErrorKind::Unsupported, "nvidia-cuda-nvrtc-cu12");
                } else {
                    module?.function(kernel)?;
                }
            }
            Ok(())
        });
    }
}
