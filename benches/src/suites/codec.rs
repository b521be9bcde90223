//! The codes alone: against nvCOMP's ANS, and a copy on the device.

use std::iter::zip;
use std::time::Duration;

use custrata::storage::ElementType;
use custrata::{DeviceBuffer, Error, ErrorKind, MIB, Result, Stream, View, ViewMut};
use custrata_codec::{Coder, Element};

use crate::bench::{Bench, Goal, gb_s, timed};
use crate::peers;
use crate::samples::{self, Sample, Samples};

const PART: usize = 32 * MIB;
/// As much as the peer's harness takes.
const PARTS: usize = 32;

/// The ratio, and the seconds that each step takes for `bytes`.
struct Figures {
    ratio: f64,
    bytes: usize,
    pack: f64,
    decode: f64,
    copy: f64,
    decode_on_host: f64,
}

fn element_of(sample: &Sample) -> Element {
    match sample.element_type {
        ElementType::Bf16 => Element::Bf16,
        ElementType::I32 => Element::I32,
        ElementType::I64 => Element::I64,
        _ => Element::Unknown,
    }
}

fn until_done(stream: &Stream, rounds: u64, work: impl FnMut() -> Result<()>) -> Result<Duration> {
    Ok(timed(rounds, work)? + timed(1, || stream.synchronize())?)
}

fn measure(bench: &mut Bench, case: &str, samples: &[Sample]) -> Result<Figures> {
    let (coder, stream) = (Coder::new(&bench.context)?, bench.context.new_stream()?);
    let (part, count) = (bench.scaled(PART), bench.scaled(PARTS).next_multiple_of(samples.len()));
    let (mut words, mut raws) = (vec![0; part / 4], Vec::new());
    for sample in samples.iter().cycle().take(count) {
        sample.fill(&mut words);
        raws.push((stream.upload(&words)?, element_of(sample)));
    }
    let objects = raws.iter().map(|(raw, element)| Ok((raw.as_slice().cast::<u8>()?, *element)));
    let objects = objects.collect::<Result<Vec<_>>>()?;
    let plans = coder.plan_all(&stream, &objects)?.into_iter().collect::<Option<Vec<_>>>();
    let plans =
        plans.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "a sample does not pack"))?;
    let allocate = |lens: Vec<usize>| -> Result<Vec<DeviceBuffer<u8>>> {
        lens.into_iter().map(|len| stream.alloc(len)).collect()
    };
    let mut packed = allocate(plans.iter().map(|plan| plan.packed_len()).collect())?;
    let mut decoded = allocate(vec![part; count])?;
    let (source, mut target) = (stream.zeros::<u8>(part * count)?, stream.alloc(part * count)?);

    let pack = bench.time(&format!("{case}, packing"), |rounds| {
        until_done(&stream, rounds, || {
            coder.plan_all(&stream, &objects)?;
            let jobs = zip(zip(&plans, &objects), &mut packed);
            coder.encode_all(
                &stream,
                jobs.map(|((plan, raw), to)| (*plan, raw.0, to.as_slice_mut())),
            )
        })
    })?;
    let mut decode = || {
        let jobs =
            zip(&packed, &mut decoded).map(|(from, to)| (from.as_slice(), to.as_slice_mut()));
        coder.decode_all(&stream, jobs)
    };
    let mut copy = || stream.copy(&source, &mut target);
    let [decode, copy] = bench.race(
        &format!("{case}, decoding"),
        [&mut |rounds| until_done(&stream, rounds, &mut decode), &mut |rounds| {
            until_done(&stream, rounds, &mut copy)
        }],
    )?;
    for ((raw, _), decoded) in zip(&objects, &decoded).take(samples.len()) {
        assert!(stream.download(raw)? == stream.download(decoded)?, "{case} changed");
    }
    let on_host = packed.iter().take(samples.len()).map(|packed| stream.download(packed));
    let on_host = on_host.collect::<Result<Vec<_>>>()?;
    let mut host = vec![0; part];
    let mut each =
        || on_host.iter().try_for_each(|packed| custrata_codec::decode(packed, &mut host));
    let turn = bench.time(&format!("{case}, on the host"), |rounds| timed(rounds, &mut each))?;

    let (bytes, packed_bytes) = (part * count, packed.iter().map(|it| it.len()).sum::<usize>());
    let decode_on_host = turn * (count / samples.len()) as f64;
    Ok(Figures {
        ratio: bytes as f64 / packed_bytes as f64,
        bytes,
        pack,
        decode,
        copy,
        decode_on_host,
    })
}

fn report(bench: &mut Bench, name: &str, figures: &Figures, least_ratio: f64) {
    let Figures { ratio, bytes, pack, decode, copy, decode_on_host } = *figures;
    let (work, shown) = (format!("{name}: ratio"), format!("{ratio:.3} to 1"));
    bench.report(&work, &shown, "the raw bytes", ratio, Goal::AtLeast(least_ratio));
    let baseline = format!("a copy on the device {}", gb_s(bytes, copy));
    for (work, seconds) in [("Decoding them", decode), ("Planning and encoding them", pack)] {
        bench.report(work, &gb_s(bytes, seconds), &baseline, copy / seconds, Goal::None);
    }
    bench.report(
        "Decoding them on the CPU",
        &gb_s(bytes, decode_on_host),
        "",
        f64::NAN,
        Goal::None,
    );
}

fn report_beside_nvcomp(bench: &mut Bench, Figures { ratio, bytes, decode, .. }: Figures) {
    let rate = bytes as f64 / decode / 1e9;
    let rows = [
        ("Their ratio beside nvCOMP's", "ratio", ratio, 3, "to 1", 0.97),
        ("Decoding them beside nvCOMP", "decode-gb-s", rate, 1, "GB/s", 2.0),
    ];
    for (work, case, ours, digits, unit, least) in rows {
        if let Some(theirs) = peers::figure("nvcomp", case) {
            let (shown, baseline) =
                (format!("{ours:.digits$} {unit}"), format!("ANS {theirs:.digits$} {unit}"));
            bench.report(work, &shown, &baseline, ours / theirs, Goal::AtLeast(least));
        }
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if let Some(Samples { name, samples }) = samples::weights(bench)? {
        let figures = measure(bench, "weights", &samples)?;
        report(bench, name, &figures, 1.42);
        report_beside_nvcomp(bench, figures);
    }
    if let Some(Samples { name, samples }) = samples::columns(bench)? {
        let figures = measure(bench, "columns", &samples)?;
        report(bench, name, &figures, 4.6);
    }
    Ok(())
}
