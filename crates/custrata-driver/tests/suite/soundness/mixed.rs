//! Random programs over every kind of stream and memory, checked against plain arithmetic. The
//! simulator also reports any race, use after free or leak.

use std::hash::{DefaultHasher, Hasher};

use custrata_driver::sys::CUresult;
use custrata_driver::{
    Context, DeviceBuffer, Graph, GreenContext, GrowableBuffer, ManagedBuffer, PinnedBuffer,
    Result, Slice, SliceMut, Stream, Temporaries, View, ViewMut,
};
use custrata_testkit::seeds::simulate_each_seed;
use custrata_testkit::{Gpu, Kernels, seeded_on_both_drivers};

const LEN: usize = 8;
const SLOTS: usize = 4;
const STREAM_KINDS: usize = 5;

enum Memory {
    Device(DeviceBuffer<u32>),
    Pinned(PinnedBuffer<u32>),
    Managed(ManagedBuffer<u32>),
    Growable(GrowableBuffer<u32>),
}

impl Memory {
    fn new(kind: usize, stream: &Stream) -> Result<Self> {
        let context = stream.context();
        let mut memory = match kind % 6 {
            0 => Self::Device(stream.alloc(LEN)?),
            1 => Self::Device(stream.zeros(2 * LEN)?.into_split(LEN)?.1),
            2 => Self::Pinned(context.alloc_pinned(LEN)?),
            3 => Self::Pinned(context.alloc_pinned(2 * LEN)?.into_split(LEN)?.1),
            4 => Self::Managed(context.alloc_managed(LEN)?),
            _ => {
                let mut buffer = context.reserve_growable(LEN)?;
                buffer.grow_to(LEN)?;
                Self::Growable(buffer)
            }
        };
        stream.copy_from_host(&[0; LEN], &mut memory)?;
        Ok(memory)
    }

    /// Gives the values, and sets them all.
    fn exchange(&mut self, stream: &Stream, value: u32) -> Result<Vec<u32>> {
        let exchange = |values: &mut [u32]| {
            let old = values.to_vec();
            values.fill(value);
            old
        };
        match self {
            Self::Pinned(buffer) => Ok(exchange(&mut buffer.write()?)),
            Self::Managed(buffer) => buffer.with_host(exchange),
            _ => {
                let old = stream.download_async(self);
                stream.fill(self, value)?;
                old.wait()
            }
        }
    }
}

impl View for Memory {
    type Element = u32;

    fn as_slice(&self) -> Slice<'_, u32> {
        match self {
            Self::Device(buffer) => buffer.as_slice(),
            Self::Pinned(buffer) => buffer.as_slice(),
            Self::Managed(buffer) => buffer.as_slice(),
            Self::Growable(buffer) => buffer.as_slice(),
        }
    }
}

impl ViewMut for Memory {
    fn as_slice_mut(&mut self) -> SliceMut<'_, u32> {
        match self {
            Self::Device(buffer) => buffer.as_slice_mut(),
            Self::Pinned(buffer) => buffer.as_slice_mut(),
            Self::Managed(buffer) => buffer.as_slice_mut(),
            Self::Growable(buffer) => buffer.as_slice_mut(),
        }
    }
}

/// Work on memories, by their place in [`Program::expected`].
#[derive(Clone, Copy)]
enum Effect {
    IncreaseFrom { target: usize, start: usize },
    Copy { from: usize, to: usize },
}

struct Program {
    dice: DefaultHasher,
    kernels: Kernels,
    /// Each with its place in `expected`.
    slots: Vec<(Memory, usize)>,
    /// Memory that only a graph still has keeps its place.
    expected: Vec<[u32; LEN]>,
}

impl Program {
    fn roll(&mut self, sides: usize) -> usize {
        self.dice.write_u8(0);
        self.dice.finish() as usize % sides
    }

    fn allocate(&mut self, stream: &Stream) -> Result<(Memory, usize)> {
        self.expected.push([0; LEN]);
        Ok((Memory::new(self.roll(6), stream)?, self.expected.len() - 1))
    }

    fn submit(&mut self, stream: &Stream) -> Result<Effect> {
        let (first, way, start) = (self.roll(SLOTS), self.roll(5), self.roll(LEN));
        let second = (first + 1 + self.roll(SLOTS - 1)) % SLOTS;
        let [(source, from), (target, to)] = self.slots.get_disjoint_mut([first, second]).unwrap();
        match way {
            0 | 1 => {
                self.kernels.increase(stream, &mut target.as_slice_mut().slice_mut(start..)?, 1)?;
                return Ok(Effect::IncreaseFrom { target: *to, start });
            }
            2 => stream.copy(source, target)?,
            3 => {
                let mut between = stream.alloc(LEN)?;
                stream.copy(source, &mut between)?;
                stream.copy(&between, target)?;
            }
            _ => {
                let mut between = stream.context().alloc_array([LEN / 2, 2])?;
                stream.copy_to_array(source, &mut between)?;
                stream.copy_from_array(&between, target)?;
            }
        }
        Ok(Effect::Copy { from: *from, to: *to })
    }

    fn expect(&mut self, effect: Effect) {
        match effect {
            Effect::IncreaseFrom { target, start } => {
                self.expected[target][start..].iter_mut().for_each(|value| *value += 1);
            }
            Effect::Copy { from, to } => self.expected[to] = self.expected[from],
        }
    }

    fn record(&mut self, main: &Stream, effects: &mut Vec<Effect>) -> Result<()> {
        let branches = [main.clone(), main.fork()?];
        effects.clear();
        for _ in 0..3 {
            let branch = &branches[self.roll(2)];
            effects.push(self.submit(branch)?);
        }
        Ok(())
    }
}

fn stream_of(kind: usize, context: &Context, lender: &Stream) -> Result<Stream> {
    match kind {
        0 => context.new_stream(),
        1 => Ok(context.default_stream()),
        2 => context.driver_pool()?.attach(&context.new_stream()?),
        3 if context.driver().has("cuGreenCtxStreamCreate") => {
            GreenContext::new(&context.device().split_sms(1)?.groups()[..1])?.new_stream()
        }
        // SAFETY: the lender outlives the program.
        _ => unsafe { context.borrow_stream(lender.share_raw()?) },
    }
}

fn run(gpu: &Gpu, seed: u64, steps: usize) -> Result<()> {
    let (context, lender, mut dice) = (&gpu.context, gpu.stream()?, DefaultHasher::new());
    dice.write_u64(seed);
    let streams = (0..STREAM_KINDS).map(|kind| stream_of(kind, context, &lender));
    let mut streams = streams.collect::<Result<Vec<_>>>()?;
    let mut program = Program { dice, kernels: gpu.kernels()?, slots: vec![], expected: vec![] };
    program.slots = (0..SLOTS).map(|_| program.allocate(&streams[0])).collect::<Result<_>>()?;
    let temporaries = Temporaries::new(&streams[2]);
    let mut graphs: Vec<(Graph, Vec<Effect>)> = Vec::new();

    for step in 0..steps as u32 {
        let (kind, slot) = (program.roll(STREAM_KINDS), program.roll(SLOTS));
        let (stream, graph) = (streams[kind].clone(), program.roll(graphs.len().max(1)));
        match (program.roll(14), graphs.get_mut(graph)) {
            (0, _) => program.slots[slot] = program.allocate(&stream)?,
            (1, _) => streams[kind] = stream_of(kind, context, &lender)?,
            (2, _) => {
                let (memory, place) = &mut program.slots[slot];
                let old = memory.exchange(&stream, step)?;
                assert_eq!(old, program.expected[*place], "step {step}");
                program.expected[*place] = [step; LEN];
            }
            (way @ (3 | 4), _) => {
                let mut effects = Vec::new();
                let work = |main: &Stream| program.record(main, &mut effects);
                let graph = if way == 3 { stream.capture(work) } else { temporaries.capture(work) };
                graphs.push((graph?, effects));
            }
            (5, Some(_)) => drop(graphs.swap_remove(graph)),
            (6, Some((graph, effects))) => graph.update(|main| program.record(main, effects))?,
            (7..10, Some((graph, effects))) => {
                stream.replay(graph)?;
                effects.iter().for_each(|&effect| program.expect(effect));
            }
            _ => {
                let effect = program.submit(&stream)?;
                program.expect(effect);
            }
        }
    }
    for (memory, place) in &program.slots {
        assert_eq!(streams[0].download(memory)?, program.expected[*place]);
    }
    Ok(())
}

seeded_on_both_drivers!(random_programs_give_what_their_order_says, 9);
fn random_programs_give_what_their_order_says(gpu: &Gpu, seed: u64) -> Result<()> {
    run(gpu, seed, 150)
}

#[test]
fn a_failure_anywhere_in_a_random_program_harms_and_leaks_nothing() {
    simulate_each_seed(20, |gpu, seed| {
        let sim = gpu.sim.as_ref().expect("a simulator");
        sim.fail_call((seed * 61 % 1200) as _, CUresult::CUDA_ERROR_UNKNOWN);
        // The program stops at the failure, unless a cleanup meets it and tries again.
        match run(gpu, seed, 100) {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_UNKNOWN) => Ok(()),
            outcome => outcome,
        }
    });
}
