//! Frames: starting, calling, returning and exiting.

use std::rc::Rc;

use super::warp::{Frame, Path, PathState};
use super::{BoundFunction, Machine, Outcome};
use crate::FindingKind;
use crate::ir::{Argument, Call, FUNCTION_WINDOW, Op, Source, Special, lanes_in};
use crate::syntax::Slot;

const MAX_CALL_DEPTH: u32 = 1024;
/// Callers' registers take host memory, which runaway recursion would exhaust before it got too deep.
const MAX_SAVED_REGISTERS: usize = 1 << 16;
/// Calls up to this depth ignore [`MAX_SAVED_REGISTERS`], which a single large kernel can exceed.
const SHALLOW_CALL: u32 = 16;
/// The driver's limit on a thread's local memory.
const LARGEST_STACK: usize = 512 << 10;
/// Where a kernel's frame starts, so that a null pointer is not in it.
pub(super) const STACK_START: usize = 16;

impl Frame<'_> {
    pub(super) fn local_end(&self) -> usize {
        self.local + self.bound.function.frame_bytes as usize
    }
}

impl<'a> Machine<'_, 'a> {
    pub(super) fn start(&mut self, entry: &Rc<BoundFunction<'a>>) -> Outcome {
        let local = STACK_START.next_multiple_of(entry.function.frame_alignment.max(1) as usize);
        let frame = Frame {
            bound: entry.clone(),
            caller: None,
            depth: 0,
            registers: 0,
            predicates: 0,
            local,
        };
        let path = self.enter(frame, self.warp.live);
        self.warp.paths.push(path);
        Ok(())
    }

    /// Makes room for a frame, and fills its special registers.
    fn enter(&mut self, frame: Frame<'a>, lanes: u32) -> Path<'a> {
        let (warp, launch, code) = (&mut *self.warp, self.grid.launch, frame.bound.code);
        fn grow<T: Default>(values: &mut Vec<T>, len: usize) {
            if values.len() < len {
                values.resize_with(len, T::default);
            }
        }
        grow(&mut warp.registers, frame.registers + code.registers as usize);
        grow(&mut warp.predicates, frame.predicates + code.predicates as usize);
        if frame.local_end() > STACK_START {
            lanes_in(lanes).for_each(|lane| grow(&mut warp.local[lane], frame.local_end()));
        }
        for &(register, special) in &code.specials {
            let value = match special {
                Special::Thread(axis) => {
                    warp.write(
                        &frame,
                        register,
                        lanes,
                        &self.grid.thread_indices[warp.index as usize][axis],
                    );
                    continue;
                }
                Special::Lane => {
                    warp.write(&frame, register, lanes, &std::array::from_fn(|lane| lane as u64));
                    continue;
                }
                Special::LaneMask(parts) => {
                    let mask = |lane: usize| {
                        let masks = [(1 << lane) - 1, 1 << lane, u64::MAX << lane << 1];
                        (0..3).filter(|&part| parts[part]).map(|part| masks[part]).sum()
                    };
                    warp.write(&frame, register, lanes, &std::array::from_fn(mask));
                    continue;
                }
                Special::Threads(axis) => launch.block[axis],
                Special::Block(axis) => self.block.index[axis],
                Special::Blocks(axis) => launch.grid[axis],
                Special::ClusterBlocks(axis) => launch.cluster[axis],
                Special::Warp => warp.index,
                Special::Multiprocessor => {
                    self.block.order.first_warp / self.block.order.warps
                        % launch.multiprocessors.max(1)
                }
                Special::Multiprocessors => launch.multiprocessors,
                Special::DynamicSharedBytes => launch.shared_bytes,
                Special::TotalSharedBytes => {
                    self.grid.shared.iter().map(|it| it.bytes as u32).sum()
                }
                Special::Workspace { shift } => (launch.workspace >> shift) as u32,
                Special::Frame => frame.local as u32,
            };
            warp.fill(&frame, register, lanes, value.into());
        }
        Path { frame: Rc::new(frame), pc: 0, lanes, state: PathState::Ready }
    }

    pub(super) fn call(&mut self, path: &mut Path<'a>, call: &Call) -> Outcome {
        // Lanes that call another function come back to this instruction.
        let targets = self.warp.read(&path.frame, call.function);
        let target = targets[path.lanes.trailing_zeros() as usize];
        let others = lanes_in(path.lanes)
            .filter(|&lane| targets[lane] != target)
            .map(|lane| 1 << lane)
            .sum();
        self.split(path, others, path.pc, PathState::Ready);

        let index = target.wrapping_sub(FUNCTION_WINDOW) as usize;
        let Some(function) =
            self.grid.kernel.module.functions.get(index).filter(|it| !it.is_kernel)
        else {
            let what = format!("calls {target:#x}, which is not a function");
            return Err(self.finding(FindingKind::OutOfBounds, path, path.lanes, &what));
        };
        if !function.is_defined {
            self.call_driver(path, &function.name, call)?;
            path.pc += 1;
            return Ok(());
        }
        let (bound, caller) = (self.grid.bind(index)?, path.frame.clone());
        let frame = Frame {
            bound,
            caller: Some((caller.clone(), path.pc)),
            depth: caller.depth + 1,
            registers: caller.registers + caller.bound.code.registers as usize,
            predicates: caller.predicates + caller.bound.code.predicates as usize,
            local: caller.local_end().next_multiple_of(function.frame_alignment.max(1) as usize),
        };
        if frame.depth > MAX_CALL_DEPTH
            || frame.local_end() > LARGEST_STACK
            || (frame.depth > SHALLOW_CALL && frame.registers > MAX_SAVED_REGISTERS)
        {
            let what = format!("overflows its stack, {} calls deep", frame.depth);
            return Err(self.finding(FindingKind::OutOfBounds, path, path.lanes, &what));
        }
        if call.arguments.len() != function.parameters.len()
            || call.results.len() != function.results.len()
        {
            let what =
                format!("calls `{}` with the wrong number of arguments or results", function.name);
            return Err(self.finding(FindingKind::Unsupported, path, path.lanes, &what));
        }
        *path = self.enter(frame, path.lanes);
        for (&from, &to) in call.arguments.iter().zip(&function.parameters) {
            self.pass(path.lanes, (&caller, from), (&path.frame, to));
        }
        Ok(())
    }

    /// The bytes of one lane's argument.
    fn argument(&self, lane: usize, frame: &Frame<'_>, argument: Argument, bytes: &mut Vec<u8>) {
        bytes.clear();
        let source = match argument {
            Argument::Slot(Slot::Memory { offset, bytes: len }) => {
                let stack =
                    self.warp.local[lane].get(frame.local + offset as usize..).unwrap_or_default();
                return bytes.extend(stack.iter().take(len as usize));
            }
            Argument::Slot(Slot::Register(index)) => Source::Register(index),
            Argument::Constant(index) => Source::Constant(index),
        };
        bytes.extend(self.warp.read(frame, source)[lane].to_le_bytes());
    }

    pub(super) fn scalar_argument(
        &self,
        lane: usize,
        frame: &Frame<'_>,
        argument: Argument,
    ) -> u64 {
        let mut bytes = Vec::new();
        self.argument(lane, frame, argument, &mut bytes);
        super::memory::little_endian(&bytes)
    }

    pub(super) fn assign(&mut self, lane: usize, (frame, slot): (&Frame<'_>, Slot), value: &[u8]) {
        match slot {
            Slot::Register(index) => {
                self.warp.register(frame, index)[lane] = super::memory::little_endian(value)
            }
            Slot::Memory { offset, bytes } => {
                let stack = self.warp.local[lane].iter_mut().skip(frame.local + offset as usize);
                stack.take(bytes as usize).zip(value).for_each(|(to, from)| *to = *from);
            }
        }
    }

    fn pass(&mut self, lanes: u32, (frame, from): (&Frame<'_>, Argument), to: (&Frame<'_>, Slot)) {
        let mut bytes = Vec::new();
        for lane in lanes_in(lanes) {
            self.argument(lane, frame, from, &mut bytes);
            self.assign(lane, to, &bytes);
        }
    }

    pub(super) fn return_to_caller(&mut self, path: &mut Path<'a>) -> Outcome {
        let frame = path.frame.clone();
        let Some((caller, pc)) = &frame.caller else {
            self.exit(path);
            return Ok(());
        };
        if let Op::Call(call) = &caller.bound.code.instructions[*pc as usize].op {
            for (&from, to) in frame.bound.function.results.iter().zip(&call.results) {
                if let Argument::Slot(to) = *to {
                    self.pass(path.lanes, (&frame, Argument::Slot(from)), (caller, to));
                }
            }
        }
        (path.frame, path.pc) = (caller.clone(), pc + 1);
        Ok(())
    }

    pub(super) fn exit(&mut self, path: &mut Path<'a>) {
        self.note_exit(path);
        self.warp.live &= !path.lanes;
        self.block.live -= path.lanes.count_ones();
        path.lanes = 0;
        // The warp's other paths may have been waiting for the lanes that exited.
        let waiting = self.warp.paths.iter_mut().filter(|other| other.state == PathState::AtWarp);
        waiting.for_each(|other| other.state = PathState::Ready);
    }
}
