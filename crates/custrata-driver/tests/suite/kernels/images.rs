//! Loading and linking.

use std::fs;

use custrata_driver::{CompileError, Compiled, ErrorKind, JitOptions, LaunchConfig, Result};
use custrata_testkit::{Gpu, on_both_drivers};

use super::{BASIC, check_basic, load, refused};

const CALLER: (&str, &str) = ("caller.ptx", include_str!("caller.ptx"));
const CALLEE: (&str, &str) = ("callee.ptx", include_str!("callee.ptx"));

fn link(gpu: &Gpu, inputs: &[(&str, &str)], options: &JitOptions) -> Result<Compiled> {
    // SAFETY: the inputs are text.
    unsafe { gpu.context.link(inputs.iter().copied(), options) }
}

/// Wraps PTX 8.0 for sm_70 as NVIDIA's nvFatbin library does, without compression.
fn fatbin(ptx: &str) -> Vec<u8> {
    let len = (ptx.len() as u32 + 1).next_multiple_of(8);
    let file = [0xba55_ed50, 0x10_0001, 80 + len, 0];
    let entry =
        [0x101_0001, 80, len, 0, 0, 64, 8 << 16, 70, 0, 0, 0x11, 0, 0, 0, 0, 0, 72, 0, 0, 0];
    let mut image: Vec<u8> = file.into_iter().chain(entry).flat_map(u32::to_le_bytes).collect();
    image.extend(ptx.bytes());
    image.resize(96 + len as usize, 0);
    image
}

on_both_drivers!(ptx_loads_as_people_save_it);
fn ptx_loads_as_people_save_it(gpu: &Gpu) -> Result<()> {
    check_basic(gpu, &load(gpu, format!("\u{feff}\r\n{}\0", BASIC.replace('\n', "\r\n")))?)
}

on_both_drivers!(a_fatbin_loads);
fn a_fatbin_loads(gpu: &Gpu) -> Result<()> {
    check_basic(gpu, &load(gpu, fatbin(BASIC))?)
}

on_both_drivers!(linked_inputs_are_saved_and_loaded_again);
fn linked_inputs_are_saved_and_loaded_again(gpu: &Gpu) -> Result<()> {
    let (folder, stream) = (tempfile::tempdir()?, gpu.stream()?);
    let linked = link(gpu, &[CALLER, CALLEE], &JitOptions::new())?;
    fs::write(folder.path().join("linked.cubin"), &linked)?;
    let saved = fs::read(folder.path().join("linked.cubin"))?;
    assert_eq!(saved[..4], *b"\x7fELF");
    let mut value = stream.upload(&[5_u32])?;
    for module in [load(gpu, saved)?, linked.load(&gpu.context)?] {
        // SAFETY: the kernel touches one word.
        unsafe {
            stream.launch(&module.function("call_triple")?, LaunchConfig::new(1, 1), &mut value)
        }?;
    }
    assert_eq!(stream.download(&value)?, [45]);
    Ok(())
}

on_both_drivers!(a_failed_link_names_the_symbol_or_the_input);
fn a_failed_link_names_the_symbol_or_the_input(gpu: &Gpu) -> Result<()> {
    let options = JitOptions::new();
    let cut = ("cut.ptx", &BASIC[..BASIC.rfind('}').unwrap()]);
    refused(link(gpu, &[], &options), ErrorKind::InvalidInput, "one input");
    refused(link(gpu, &[CALLEE, cut], &options), ErrorKind::InvalidInput, "cut.ptx");
    let error = refused(link(gpu, &[CALLER], &options), ErrorKind::InvalidInput, "'triple'");
    assert!(error.detail::<CompileError>().unwrap().log.contains("'triple'"), "{error:?}");
    Ok(())
}

on_both_drivers!(a_failed_load_carries_the_log);
fn a_failed_load_carries_the_log(gpu: &Gpu) -> Result<()> {
    let cut = &BASIC[..BASIC.rfind('}').unwrap()];
    for (ptx, words) in [(cut, "syntax error"), (CALLER.1, "'triple'")] {
        let error = refused(load(gpu, ptx), ErrorKind::InvalidInput, words);
        let log = &error.detail::<CompileError>().unwrap().log;
        assert!(log.contains(words) && error.status().is_some(), "{error:?}");
    }
    refused(load(gpu, "kernels/saxpy.ptx"), ErrorKind::InvalidInput, "cannot load the module");
    check_basic(gpu, &load(gpu, BASIC)?)
}

on_both_drivers!(an_image_cut_short_never_reaches_the_driver);
fn an_image_cut_short_never_reaches_the_driver(gpu: &Gpu) -> Result<()> {
    let cubin = link(gpu, &[CALLER, CALLEE], &JitOptions::new())?;
    for image in [cubin.as_ref(), &fatbin(BASIC)] {
        for len in [0, 4, 15, 63, image.len() / 2] {
            refused(load(gpu, &image[..len]), ErrorKind::InvalidInput, "cut short");
        }
    }
    Ok(())
}

on_both_drivers!(options_reach_the_compiler);
fn options_reach_the_compiler(gpu: &Gpu) -> Result<()> {
    // A kernel of a new name, as the driver says nothing about one in its cache.
    let name = format!("hungry{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    let each = |line: fn(usize) -> String| (0..60).map(line).collect::<String>();
    let loads = each(|i| format!("ld.volatile.global.u32 %r{i}, [%at+{}];\n", 4 * i));
    let stores = each(|i| format!("st.volatile.global.u32 [%at+{}], %r{i};\n", 4 * i));
    let ptx = format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry {name}(.param .u64 p) {{\n\
         .reg .u64 %at;\n.reg .u32 %r<60>;\nld.param.u64 %at, [p];\n{loads}{stores}ret;\n}}\n"
    );
    // SAFETY: it is text.
    let load_with = |options: JitOptions| unsafe { gpu.context.load_module_with(&ptx, &options) };
    let module = load_with(JitOptions::new().max_registers(24).optimization_level(3).verbose())?;
    assert_eq!(module.function(&name)?.attributes().registers, 24, "{}", module.log());
    assert!(module.log().contains(&name), "{:?}", module.log());
    for options in [JitOptions::new().line_info(), JitOptions::new().debug_info()] {
        load_with(options)?.function(&name)?;
    }
    for options in [JitOptions::new().max_registers(0), JitOptions::new().optimization_level(5)] {
        refused(load_with(options), ErrorKind::InvalidInput, "0 to 4");
    }
    Ok(())
}
