//! The simulator can fail: each mistake, made with raw calls, is caught, and its correction is not.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use custrata_sim::{Builder, CUresult, Simulator, ViolationKind};
use custrata_sys::*;

type Outcome<T = ()> = Result<T, CallError>;

const GRANULE: usize = 2 << 20;

/// A program written on raw calls.
struct Program {
    sim: Simulator,
    cu: Driver,
}

impl Program {
    fn new(seed: u64) -> Self {
        Self::on(Simulator::builder().devices(2).seed(seed))
    }

    fn on(builder: Builder) -> Self {
        let sim = builder.build();
        let program = Self { cu: sim.driver(), sim };
        program.enter(0);
        program
    }

    fn enter(&self, device: i32) {
        let mut context = null_mut();
        unsafe {
            self.cu.cuDevicePrimaryCtxRetain(&mut context, device).unwrap();
            self.cu.cuCtxSetCurrent(context).unwrap();
        }
    }

    fn stream(&self) -> Outcome<CUstream> {
        let mut stream = null_mut();
        unsafe { self.cu.cuStreamCreate(&mut stream, 1) }.map(|()| stream)
    }

    fn alloc(&self, bytes: usize) -> Outcome<u64> {
        let mut address = 0;
        unsafe { self.cu.cuMemAlloc(&mut address, bytes) }.map(|()| address)
    }

    fn fill(&self, address: u64, value: u8, stream: CUstream) -> Outcome {
        unsafe { self.cu.cuMemsetD8Async(address, value, 16, stream) }
    }

    fn first_byte(&self, address: u64, stream: CUstream) -> Outcome<u8> {
        let mut byte = 0_u8;
        unsafe { self.cu.cuMemcpyDtoHAsync((&raw mut byte).cast(), address, 1, stream) }
            .map(|()| byte)
    }

    /// A kernel that takes an address.
    fn kernel(&self, name: &str) -> Outcome<CUfunction> {
        let text = format!(".version 8.0 .target sm_70 .entry {name}(.param .u64 at) {{ ret; }}\0");
        let (mut module, mut kernel) = (null_mut(), null_mut());
        unsafe {
            self.cu.cuModuleLoadData(&mut module, text.as_ptr().cast())?;
            self.cu.cuModuleGetFunction(
                &mut kernel,
                module,
                format!("{name}\0").as_ptr().cast(),
            )?;
        }
        Ok(kernel)
    }

    fn launch(&self, kernel: CUfunction, mut address: u64, stream: CUstream) -> Outcome {
        let arguments = &mut (&raw mut address).cast();
        unsafe {
            self.cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, null_mut())
        }
    }

    fn touch(&self, address: u64, stream: CUstream) -> Outcome {
        self.launch(self.kernel("touch")?, address, stream)
    }

    fn with_writing_kernel(self) -> Self {
        self.sim.register_kernel("touch", |k| k.arg(0).and_then(|at| k.write(at, &[1_u32])));
        self
    }

    fn map(&self) -> Outcome<u64> {
        let location =
            CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
        let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let properties = CUmemAllocationProp { type_, location, ..Default::default() };
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (mut address, mut handle) = (0, 0);
        unsafe {
            self.cu.cuMemAddressReserve(&mut address, GRANULE, 0, 0, 0)?;
            self.cu.cuMemCreate(&mut handle, GRANULE, &properties, 0)?;
            self.cu.cuMemMap(address, GRANULE, 0, handle, 0)?;
            self.cu.cuMemSetAccess(address, GRANULE, &CUmemAccessDesc { location, flags }, 1)?;
        }
        Ok(address)
    }

    fn caught(&self) -> Vec<ViolationKind> {
        self.sim.take_violations().iter().map(|violation| violation.kind()).collect()
    }
}

#[test]
fn a_missing_wait_is_a_race_under_every_seed() -> Outcome {
    for (seed, ordering) in (0..20).flat_map(|seed| ["none", "event", "host"].map(|o| (seed, o))) {
        let p = Program::new(seed);
        let (writer, reader, buffer, mut event) =
            (p.stream()?, p.stream()?, p.alloc(16)?, null_mut());
        p.fill(buffer, 1, reader)?;
        unsafe { p.cu.cuStreamSynchronize(reader) }?;
        p.fill(buffer, 2, writer)?;
        match ordering {
            "event" => unsafe {
                p.cu.cuEventCreate(&mut event, 0)?;
                p.cu.cuEventRecord(event, writer)?;
                p.cu.cuStreamWaitEvent(reader, event, 0)?;
            },
            "host" => unsafe { p.cu.cuStreamSynchronize(writer) }?,
            _ => {}
        }
        let seen = p.first_byte(buffer, reader)?;
        match ordering {
            "none" => assert_eq!(p.caught(), [ViolationKind::Race], "seed {seed}"),
            _ => assert_eq!((seen, p.caught()), (2, vec![]), "seed {seed}, {ordering}"),
        }
    }
    Ok(())
}

#[test]
fn unordered_work_runs_in_an_order_that_the_seed_decides() -> Outcome {
    let order = |seed| {
        let (p, order) = (Program::new(seed), Arc::new(Mutex::new(Vec::new())));
        let log = order.clone();
        p.sim.register_fallback(move |k| k.arg::<u64>(0).map(|id| log.lock().unwrap().push(id)));
        let kernel = p.kernel("any")?;
        (0..3).try_for_each(|id| p.launch(kernel, id, p.stream()?))?;
        assert!(order.lock().unwrap().is_empty(), "work runs late");
        unsafe { p.cu.cuCtxSynchronize() }?;
        Outcome::Ok(order.lock().unwrap().clone())
    };
    assert_eq!(order(5)?, order(5)?);
    assert_eq!((0..60).map(order).collect::<Outcome<BTreeSet<_>>>()?.len(), 6);
    Ok(())
}

#[test]
fn a_kernel_on_freed_memory_faults_the_context() -> Outcome {
    let p = Program::new(0).with_writing_kernel();
    let (stream, buffer) = (p.stream()?, p.alloc(16)?);
    unsafe { p.cu.cuMemFree(buffer) }?;
    p.touch(buffer, stream)?;
    let status = unsafe { p.cu.cuStreamSynchronize(stream) }.unwrap_err().status();
    assert_eq!(
        (status, p.caught()),
        (CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, vec![ViolationKind::UseAfterFree])
    );
    assert_eq!(p.alloc(16).unwrap_err().status(), status, "the fault is sticky");
    Ok(())
}

#[test]
fn unmapping_needs_proof_that_the_work_is_done() -> Outcome {
    for (ran, waited) in [(false, false), (true, false), (true, true)] {
        let p = Program::new(0);
        let (stream, address) = (p.stream()?, p.map()?);
        p.fill(address, 1, stream)?;
        if ran {
            assert_eq!(p.caught(), []);
        }
        if waited {
            unsafe { p.cu.cuStreamSynchronize(stream) }?;
        }
        unsafe { p.cu.cuMemUnmap(address, GRANULE) }?;
        assert_eq!(p.caught(), [ViolationKind::UseAfterFree][..usize::from(!waited)]);
    }
    Ok(())
}

#[test]
fn an_overrun_and_an_unwritten_read_are_caught() -> Outcome {
    let p = Program::new(0).with_writing_kernel();
    let (stream, buffer, _neighbour) = (p.stream()?, p.alloc(512)?, p.alloc(512)?);
    p.fill(buffer, 1, stream)?;
    p.first_byte(buffer + 15, stream)?;
    assert_eq!(p.caught(), []);
    p.first_byte(buffer + 16, stream)?;
    assert_eq!(p.caught(), [ViolationKind::UnwrittenRead]);
    p.touch(buffer + 512, stream)?;
    assert_eq!(p.caught(), [ViolationKind::IllegalAddress]);
    Ok(())
}

#[test]
fn a_wrong_or_missing_context_is_caught() -> Outcome {
    let p = Program::new(0);
    let (stream, buffer) = (p.stream()?, p.alloc(16)?);
    p.enter(1);
    assert!(p.fill(buffer, 1, stream).is_err());
    std::thread::scope(|scope| _ = scope.spawn(|| assert!(p.alloc(16).is_err())));
    assert_eq!(p.caught(), [ViolationKind::WrongContext; 2]);
    p.enter(0);
    p.fill(buffer, 1, stream)
}

#[test]
fn a_leak_is_caught_when_its_context_goes_and_at_the_end() -> Outcome {
    let p = Program::new(0);
    p.alloc(48)?;
    unsafe { p.cu.cuDevicePrimaryCtxRelease(0) }?;
    let [leak] = &p.sim.finish()[..] else { panic!("one violation") };
    assert!(leak.kind() == ViolationKind::Leak && leak.to_string().contains("48 bytes"));

    p.enter(1);
    p.stream()?;
    let left: Vec<_> = p.sim.finish().iter().map(ToString::to_string).collect();
    assert_eq!(
        left,
        ["a stream", "a context of device 1"]
            .map(|what| format!("Leak: {what} was never released"))
    );
    Ok(())
}

#[test]
fn handles_and_addresses_are_recycled_and_stale_ones_caught() -> Outcome {
    let p = Program::new(0);
    let (stream, buffer) = (p.stream()?, p.alloc(64)?);
    unsafe {
        p.cu.cuStreamDestroy(stream)?;
        p.cu.cuMemFree(buffer)?;
        assert!(p.cu.cuStreamSynchronize(stream).is_err() && p.cu.cuMemFree(buffer).is_err());
    }
    assert_eq!(p.caught(), [ViolationKind::StaleHandle; 2]);
    assert_eq!((p.stream()?, p.alloc(64)?), (stream, buffer));
    Ok(())
}

#[test]
fn a_cubins_variable_that_starts_as_an_address_is_refused_and_its_neighbours_are_not() -> Outcome {
    let p = Program::new(0);
    // `v = 7`, `pointer = &v`, `after = 9` and `constant_pointer = &after`, from NVRTC.
    let cubin = include_bytes!("../../../custrata-fuzz/seeds/image/cubin-with-pointers");
    let (mut module, mut address) = (null_mut(), 0);
    unsafe { p.cu.cuModuleLoadData(&mut module, cubin.as_ptr().cast()) }?;
    let mut first_byte = |name: &CStr| {
        unsafe { p.cu.cuModuleGetGlobal(&mut address, null_mut(), module, name.as_ptr()) }?;
        p.first_byte(address, p.stream()?)
    };
    assert_eq!([first_byte(c"v")?, first_byte(c"after")?], [7, 9]);
    for name in [c"pointer", c"constant_pointer"] {
        assert_eq!(first_byte(name).unwrap_err().status(), CUresult::CUDA_ERROR_NOT_SUPPORTED);
    }
    assert_eq!(p.caught(), [ViolationKind::BadKernel; 2]);
    Ok(())
}

#[test]
fn a_kernel_with_nothing_to_run_or_with_a_panicking_closure_is_caught() -> Outcome {
    let p = Program::new(0);
    let cubin = include_bytes!("../../../custrata-fuzz/seeds/image/cubin");
    let (mut module, mut kernel, mut zeros) = (null_mut(), null_mut(), [0_u64; 8]);
    let mut arguments = [zeros.as_mut_ptr().cast(); 8];
    let refused = unsafe {
        p.cu.cuModuleLoadData(&mut module, cubin.as_ptr().cast())?;
        p.cu.cuModuleGetFunction(&mut kernel, module, c"k".as_ptr())?;
        p.cu.cuLaunchKernel(
            kernel,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            p.stream()?,
            arguments.as_mut_ptr(),
            null_mut(),
        )
    };
    assert_eq!(refused.unwrap_err().status(), CUresult::CUDA_ERROR_NOT_FOUND);
    p.sim.register_kernel("touch", |_| panic!("on purpose"));
    p.touch(0, p.stream()?)?;
    assert_eq!(p.caught(), [ViolationKind::BadKernel; 2]);
    Ok(())
}

#[test]
fn a_chosen_call_fails_once_and_only_in_its_own_simulator() -> Outcome {
    let (p, other) = (Program::new(0), Program::new(0));
    p.sim.fail_function("cuMemAlloc", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let outcomes = [&p, &other, &p, &p].map(|program| program.alloc(8).is_ok());
    assert_eq!((outcomes, p.sim.calls_to("cuMemAlloc")), ([true, true, false, true], 3));
    Ok(())
}

#[test]
fn a_device_has_an_h100s_memory_without_committing_it() -> Outcome {
    let p = Program::new(0);
    let (mut free, mut total, stream) = (0, 0, p.stream()?);
    let end = p.alloc(79 << 30)? + (79 << 30);
    p.fill(end - 16, 3, stream)?;
    assert_eq!(p.first_byte(end - 1, stream)?, 3);
    unsafe { p.cu.cuMemGetInfo(&mut free, &mut total) }?;
    assert_eq!((free, total), (85_017_493_504 - (79 << 30), 85_017_493_504));
    assert_eq!(p.alloc(1 << 30).unwrap_err().status(), CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    Ok(())
}

#[test]
fn the_controls_refuse_what_would_mislead_safe_code_or_a_test() {
    let sim = Simulator::new();
    let misuses: [&dyn Fn(); _] = [
        &|| sim.fail_call(0, CUresult::CUDA_SUCCESS),
        &|| sim.fail_function("cuMemHostAlloc", 0, CUresult::CUDA_SUCCESS),
        &|| sim.register_kernel("custrata_fill_u32", |_| Ok(())),
        &|| _ = sim.calls_to("cuMemAlloc_v2"),
        &|| _ = Simulator::builder().without_function("cuMemAloc"),
        &|| _ = Simulator::builder().devices(65),
    ];
    assert_eq!(misuses.map(|misuse| catch_unwind(AssertUnwindSafe(misuse)).is_err()), [true; 6]);
}

#[test]
fn a_named_closure_wins_and_the_fallback_never_stands_in_for_custratas_own_kernels() -> Outcome {
    let (p, ran) = (Program::new(0), Arc::new(Mutex::new(Vec::new())));
    let (named, fallback) = (ran.clone(), ran.clone());
    p.sim.register_kernel("named", move |k| {
        named.lock().unwrap().push(format!("own {}", k.name()));
        Ok(())
    });
    p.sim.register_fallback(move |k| {
        fallback.lock().unwrap().push(format!("fallback {}", k.name()));
        Ok(())
    });
    let stream = p.stream()?;
    for name in ["named", "anything", "custrata_anything"] {
        p.launch(p.kernel(name)?, 0, stream)?;
    }
    assert_eq!(p.caught(), []);
    assert_eq!(*ran.lock().unwrap(), ["own named", "fallback anything"]);
    Ok(())
}

#[test]
fn queued_work_dies_when_the_driver_shuts_down() -> Outcome {
    for is_injected in [false, true] {
        let (p, mut bytes) = (Program::new(0), [0_u8; 16]);
        let start = bytes.as_mut_ptr();
        unsafe { p.cu.cuMemHostRegister(start.cast(), 16, 0) }?;
        p.fill(start.addr() as u64, 1, p.stream()?)?;
        match is_injected {
            true => p.sim.fail_call(0, CUresult::CUDA_ERROR_DEINITIALIZED),
            false => p.sim.shut_down(),
        }
        assert!(unsafe { p.cu.cuMemHostUnregister(start.cast()) }.is_err());
        assert_eq!((p.sim.finish(), bytes), (vec![], [0; 16]));
    }
    Ok(())
}

#[test]
fn a_closure_that_calls_the_simulator_fails_instead_of_hanging() -> Outcome {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let p = Program::on(Simulator::builder().on_violation(move |violation| {
        log.lock().unwrap().push(violation.kind());
        _ = Simulator::new().calls();
    }));
    let sim = p.sim.clone();
    p.sim.register_kernel("touch", move |_| Ok(_ = sim.calls()));
    p.touch(0, p.stream()?)?;
    assert_eq!(p.caught(), [ViolationKind::BadKernel]);
    assert_eq!(*heard.lock().unwrap(), [ViolationKind::BadKernel]);
    Ok(())
}
