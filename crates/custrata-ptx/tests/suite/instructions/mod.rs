//! Every instruction form against the H100's answers, which `answers.txt` records: a checksum where
//! they must be equal bit for bit, and a sample where the ISA only bounds the error.

mod forms;
mod operands;

use std::{env, fs};

use custrata_driver::Result;
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, run_real, simulate};

use self::forms::kinds;
use self::operands::{THREADS, float_layout, operands};

fn is_approximate(form: &str) -> bool {
    form.contains(".approx") || form.contains(".full")
}

/// Each edge value of the first operand, and some of the random ones.
fn sampled_threads() -> impl Iterator<Item = usize> {
    (0..24).map(|edge| 25 * edge).chain((576..THREADS).step_by(5))
}

/// A line for each form: its answers in hexadecimal, a tab, and the form.
fn answers(gpu: &Gpu) -> Result<Vec<String>> {
    let (stream, mut lines) = (gpu.stream()?, Vec::new());
    for forms in forms::all().chunks(32) {
        for (form, results) in forms.iter().zip(forms::run(&stream, forms)?) {
            let mix = |sum: u64, result: &u64| {
                (sum.rotate_left(29) ^ result).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            };
            let numbers = match is_approximate(form) {
                true => Vec::from_iter(sampled_threads().map(|thread| results[thread])),
                false => vec![results.iter().fold(0, mix)],
            };
            lines.push(format!(
                "{}\t{form}",
                Vec::from_iter(numbers.iter().map(|it| format!("{it:x}"))).join(" ")
            ));
        }
    }
    Ok(lines)
}

fn value(bits: u64, (exponent, fraction): (u32, u32)) -> f64 {
    let (power, digits) =
        ((bits >> fraction) as i32 & ((1 << exponent) - 1), bits & ((1 << fraction) - 1));
    let magnitude = match (power == (1 << exponent) - 1, digits) {
        (true, 0) => f64::INFINITY,
        (true, _) => f64::NAN,
        _ => {
            let mantissa = digits as f64 / 2_f64.powi(fraction as i32) + f64::from(power.min(1));
            mantissa * 2_f64.powi(power.max(1) + 1 - (1 << (exponent - 1)))
        }
    };
    if bits >> (exponent + fraction) & 1 == 0 { magnitude } else { -magnitude }
}

/// Whether two answers differ by no more than the ISA lets one of them be wrong.
fn is_within_bounds(form: &str, operand: u64, ours: u64, theirs: u64) -> bool {
    let kind = kinds(form, '<').next().unwrap();
    let layout @ (exponent, fraction) = float_layout(kind).unwrap();
    let shifts: &[u32] = if kind.ends_with("x2") { &[0, 16] } else { &[0] };
    shifts.iter().all(|shift| {
        let [x, a, b] = [operand, ours, theirs]
            .map(|bits| (bits >> shift) & (u64::MAX >> (63 - exponent - fraction)));
        let last_place = if form.contains(".ftz.f64") { 1 << 32 } else { 1 };
        let (is_near, [x, a, b]) =
            (a.abs_diff(b) <= last_place, [x, a, b].map(|bits| value(bits, layout)));
        is_near
            || match &form[..3] {
                "sin" | "cos" => {
                    x.abs() > std::f64::consts::PI || (a - b).abs() <= 2_f64.powf(-20.5)
                }
                "lg2" => (a - b).abs() <= 2_f64.powi(-22) * b.abs().max(1.0),
                "tan" => (a - b).abs() <= 2_f64.powi(-11) * b.abs(),
                _ => false,
            }
    })
}

fn check(gpu: &Gpu) -> Result<()> {
    let (found, recorded) = (answers(gpu)?, Vec::from_iter(include_str!("answers.txt").lines()));
    let agrees = |found: &str, recorded: &str| {
        let [(ours, form), (theirs, recorded_form)] =
            [found, recorded].map(|line| line.split_once('\t').unwrap());
        assert_eq!(form, recorded_form, "the forms have changed; record them again");
        let numbers = |text: &str| {
            Vec::from_iter(text.split(' ').map(|it| u64::from_str_radix(it, 16).unwrap()))
        };
        ours == theirs
            || is_approximate(form) && {
                let operands = operands(kinds(form, '>').next().unwrap(), 0);
                let mut samples =
                    sampled_threads().zip(numbers(ours).into_iter().zip(numbers(theirs)));
                samples.all(|(thread, (ours, theirs))| {
                    is_within_bounds(form, operands[thread], ours, theirs)
                })
            }
    };
    let wrong = found.iter().zip(&recorded).filter(|(found, recorded)| !agrees(found, recorded));
    assert_eq!(Vec::from_iter(wrong.filter_map(|(line, _)| line.split('\t').nth(1))), [""; 0]);
    assert_eq!(found.len(), recorded.len());
    Ok(())
}

// Not `on_both_drivers!`: the seed changes nothing here, and the forms need compute capability 9.0.
#[test]
fn each_form_answers_as_the_h100_simulated() {
    simulate(Simulator::builder(), check);
}

/// With `CUSTRATA_RECORD` set to a path, it writes a new `answers.txt` there instead.
#[test]
#[ignore = "needs a GPU"]
fn each_form_answers_as_the_h100_real() {
    run_real(|gpu| match env::var_os("CUSTRATA_RECORD") {
        Some(path) => Ok(fs::write(path, answers(gpu)?.join("\n") + "\n")?),
        None if gpu.device().info()?.name.contains(" H") => check(gpu),
        None => {
            eprintln!("skipped: the answers are those of an H100");
            Ok(())
        }
    });
}
