//! The loop that runs instructions.

use super::warp::{Path, PathState};
use super::{Machine, Outcome, Scratch};
use crate::FindingKind;
use crate::ir::{Boundary, Op, Surface, Texture, lanes_in};

/// Strong reads, with no change to memory between them, after which a path is taken to be waiting.
const POLLS: u32 = 8;
/// What passes each time that a warp reads a clock, in nanoseconds, so that timed waits end soon.
const TICK: u64 = 20_000;

impl<'a> Machine<'_, 'a> {
    /// Runs a path until it splits, waits, calls, returns, comes to `stop` or has used its budget.
    pub(super) fn run_path(
        &mut self,
        path: &mut Path<'a>,
        stop: u32,
        budget: &mut u32,
        scratch: &mut Scratch,
    ) -> Outcome {
        let frame = &*path.frame.clone();
        let code = frame.bound.code;
        while *budget > 0 && path.pc < stop {
            *budget -= 1;
            let instruction = &code.instructions[path.pc as usize];
            let lanes = path.lanes & self.warp.test(frame, instruction.guard);
            let (warp, values) = (&mut *self.warp, &mut scratch.values);
            match &instruction.op {
                // This sets the guard of the access that follows, so it must run even with no
                // active lane.
                Op::Surface(surface) => self.locate_in_surface(path, lanes, surface)?,
                _ if lanes == 0 => {}
                Op::Vector { to, from: [a, b, c], function } => {
                    function(
                        [warp.read(frame, *a), warp.read(frame, *b), warp.read(frame, *c)],
                        values,
                    );
                    warp.write_by_swap(frame, *to, lanes, values);
                }
                Op::Scalar { to, from, function } => {
                    let [a, b, c, d] = from.map(|source| warp.read(frame, source));
                    lanes_in(lanes).for_each(|lane| {
                        values[lane] = function([a[lane], b[lane], c[lane], d[lane]])
                    });
                    warp.write_by_swap(frame, *to, lanes, values);
                }
                Op::Test { to, from: [a, b], function } => {
                    warp.set(
                        frame,
                        *to,
                        lanes,
                        function(warp.read(frame, *a), warp.read(frame, *b)),
                    );
                }
                Op::Logic { to, from: [a, b], function } => {
                    warp.set(
                        frame,
                        *to,
                        lanes,
                        function(warp.test(frame, *a), warp.test(frame, *b)),
                    );
                }
                Op::Select { to, from: [a, b], first_if } => {
                    let (a, b, first) =
                        (warp.read(frame, *a), warp.read(frame, *b), warp.test(frame, *first_if));
                    **values = *if first == 0 { b } else { a };
                    if first != 0 {
                        lanes_in(lanes & !first).for_each(|lane| values[lane] = b[lane]);
                    }
                    warp.write_by_swap(frame, *to, lanes, values);
                }
                Op::Branch(target) if lanes == path.lanes => {
                    if *target <= path.pc && warp.polls >= POLLS {
                        (warp.polls, path.state, path.pc) = (0, PathState::Yielded, *target);
                        return Ok(());
                    }
                    path.pc = *target;
                    continue;
                }
                Op::Load { to, ty, address, semantics } => {
                    self.load(path, lanes, to, (*ty, address, *semantics), scratch)?
                }
                Op::Store { from, ty, address, semantics } => {
                    self.store(path, lanes, from, (*ty, address, *semantics), scratch)?
                }
                Op::Atomic { to, from, ty, address, semantics, function } => {
                    let operands = from.map(|source| *warp.read(frame, source));
                    let old = self.update(
                        path,
                        lanes,
                        (*ty, address, *semantics),
                        &operands,
                        function,
                        to.is_some(),
                    )?;
                    to.inspect(|&to| self.warp.write(frame, to, lanes, &old));
                }
                Op::CopyAsync { addresses, bytes, source_bytes } => {
                    self.start_copies(path, lanes, addresses, *bytes, *source_bytes)?;
                }
                Op::CommitCopies => lanes_in(lanes).for_each(|lane| {
                    warp.copy_groups[lane] = warp.copy_groups[lane].wrapping_add(1)
                }),
                Op::WaitForCopies(pending) => self.finish_copies(path, lanes, *pending)?,
                Op::Fence(scope) => warp.order.fence(&mut self.block.order, lanes, *scope),
                Op::ActiveMask(to) => warp.fill(frame, *to, lanes, lanes.into()),
                Op::Clock { to, shift } => {
                    warp.time += TICK;
                    warp.fill(frame, *to, lanes, warp.time >> shift);
                }
                Op::Texture(texture) => self.sample(path, lanes, texture)?,
                Op::WaitForPrevious => self.grid.host.wait_for_previous(),
                Op::Collective(op)
                    if lanes == path.lanes && self.try_collective(path, op, values) => {}
                Op::Matrix(matrix) if lanes == self.warp.live => self.matrix(path, matrix)?,
                op => {
                    self.split(path, path.lanes & !lanes, path.pc + 1, PathState::Ready);
                    return self.run_control_op(path, op);
                }
            }
            path.pc += 1;
        }
        Ok(())
    }

    /// Runs, in all lanes of the path, an instruction after which another path may be next.
    fn run_control_op(&mut self, path: &mut Path<'a>, op: &Op) -> Outcome {
        match op {
            Op::Branch(target) => path.pc = *target,
            Op::BranchByIndex { index, table } => {
                let indices = *self.warp.read(&path.frame, *index);
                let table = &path.frame.bound.code.tables[*table];
                for lane in lanes_in(path.lanes) {
                    let Some(&target) = table.get(indices[lane] as u32 as usize) else {
                        return Err(self.finding(
                            FindingKind::OutOfBounds,
                            path,
                            1 << lane,
                            "branches past the end of a table",
                        ));
                    };
                    self.split(path, 1 << lane, target, PathState::Ready);
                }
            }
            Op::Call(call) => self.call(path, call)?,
            Op::Return => self.return_to_caller(path)?,
            Op::Exit => self.exit(path),
            Op::Barrier(barrier) => self.arrive(path, barrier)?,
            Op::Collective(op) => self.wait_for_members(path, op)?,
            Op::Matrix(_) => path.state = PathState::AtWarp,
            Op::Trap => {
                return Err(self.finding(FindingKind::Trap, path, path.lanes, "runs `trap`"));
            }
            _ => {
                let opcode = &path.frame.bound.statement(path.pc).opcode;
                let what = format!("reaches `{opcode}`, which is not implemented in this form");
                return Err(self.finding(FindingKind::Unsupported, path, path.lanes, &what));
            }
        }
        Ok(())
    }

    fn sample(&mut self, path: &Path<'a>, lanes: u32, texture: &Texture) -> Outcome {
        for lane in lanes_in(lanes) {
            let read = |source| self.warp.read(&path.frame, source)[lane];
            let at = texture.at.iter().map(|&(source, ty)| match ty.format() {
                Some(format) => format.to_f64(read(source)),
                None => ty.width().value(read(source)) as f64,
            });
            let (at, level) = (at.collect::<Vec<_>>(), f32::from_bits(read(texture.level) as u32));
            let channels = self.grid.host.sample(read(texture.handle), &at, level);
            let channels =
                channels.map_err(|it| self.finding(it.kind, path, 1 << lane, &it.message))?;
            for (&to, channel) in texture.to.iter().zip(channels) {
                self.warp.register(&path.frame, to)[lane] = channel.into();
            }
        }
        Ok(())
    }

    fn locate_in_surface(&mut self, path: &Path<'a>, lanes: u32, surface: &Surface) -> Outcome {
        let mut inside = 0;
        for lane in lanes_in(lanes) {
            let read = |source| self.warp.read(&path.frame, source)[lane];
            let at: Vec<_> = surface.at.iter().map(|&source| read(source) as i32).collect();
            let clamps = surface.boundary == Boundary::Clamp;
            let address = self.grid.host.surface(read(surface.handle), &at, surface.bytes, clamps);
            match address.map_err(|it| self.finding(it.kind, path, 1 << lane, &it.message))? {
                Some(address) => {
                    self.warp.register(&path.frame, surface.to)[lane] = address;
                    inside |= 1 << lane;
                }
                None if surface.boundary == Boundary::Zero => {}
                None => {
                    let what = format!(
                        "touches {at:?}, which is outside its surface; the first coordinate counts bytes"
                    );
                    return Err(self.finding(FindingKind::OutOfBounds, path, 1 << lane, &what));
                }
            }
        }
        self.warp.set(&path.frame, surface.is_inside, path.lanes, inside);
        Ok(())
    }
}
