//! Expands `forms.txt`, and runs the forms on a driver.

use std::collections::HashMap;
use std::fmt::Write;

use custrata_driver::{LaunchConfig, Result, Stream};

use super::operands::{THREADS, operands, register_bits};

const BLOCK: usize = 128;

pub fn all() -> Vec<String> {
    let lines = include_str!("forms.txt").lines();
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).flat_map(expand).collect()
}

fn expand(line: &str) -> Vec<String> {
    if line.as_bytes()[1] == b'=' {
        let (choices, rest) = line[2..].split_once(' ').unwrap();
        let name = format!("${}", &line[..1]);
        let choices = choices.trim_end_matches(':').split('|');
        return choices.flat_map(|choice| expand(&rest.replace(&name, choice))).collect();
    }
    let Some((before, rest)) = line.split_once('(') else { return vec![line.into()] };
    let (choices, after) = rest.split_once(')').unwrap();
    choices.split('|').flat_map(|choice| expand(&format!("{before}{choice}{after}"))).collect()
}

/// The types that follow `mark` in a form: `>` for its operands, and `<` for its results.
pub fn kinds(form: &str, mark: char) -> impl Iterator<Item = &str> {
    form.split(mark).skip(1).map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next().unwrap())
}

/// One kernel for all the forms, the columns of operands that it reads, and its count of results.
pub fn kernel(forms: &[String]) -> (String, Vec<u64>, usize) {
    let mut ptx = format!(
        ".version 8.1\n.target sm_90\n.address_size 64
        .entry forms(.param .u64 operands, .param .u64 results, .param .u64 scratch) {{
        .reg .b64 %in, %out, %global, %t; .reg .b32 %shared, %i, %j;
        .shared .align 16 .b8 tile[{}];
        mov.u32 %i, %tid.x; mov.u32 %shared, tile; mad.lo.u32 %shared, %i, 16, %shared;
        mov.u32 %j, %ctaid.x; mad.lo.u32 %i, %j, {BLOCK}, %i;
        ld.param.u64 %in, [operands]; mad.wide.u32 %in, %i, 8, %in;
        ld.param.u64 %out, [results]; mad.wide.u32 %out, %i, 8, %out;
        ld.param.u64 %global, [scratch]; mad.wide.u32 %global, %i, 16, %global;\n",
        16 * BLOCK
    );
    let (mut columns, mut inputs, mut results) = (HashMap::new(), Vec::new(), 0);
    for form in forms {
        let (mut body, mut before, mut after) = (form.clone(), String::new(), String::new());
        for (slot, kind) in kinds(form, '>').enumerate() {
            let at = *columns.entry((kind, slot)).or_insert_with(|| {
                inputs.extend(operands(kind, slot));
                8 * (inputs.len() - THREADS)
            });
            body = body.replacen(&format!(">{kind}"), &format!("a{slot}"), 1);
            _ = match register_bits(kind) {
                1 => write!(
                    before,
                    ".reg .pred a{slot}; ld.global.b64 %t, [%in+{at}]; setp.ne.b64 a{slot}, %t, 0; "
                ),
                n => write!(before, ".reg .b{n} a{slot}; ld.global.b{n} a{slot}, [%in+{at}]; "),
            };
        }
        for (slot, kind) in kinds(form, '<').enumerate() {
            body = body.replacen(&format!("<{kind}"), &format!("d{slot}"), 1);
            let (register, widen) = match register_bits(kind) {
                1 => ("pred".into(), "selp.u64 %t, 1, 0,".into()),
                n => (format!("b{n}"), format!("cvt.u64.u{n} %t,")),
            };
            _ = write!(before, ".reg .{register} d{slot}; ");
            _ = write!(
                after,
                "{widen} d{slot}; st.global.b64 [%out+{}], %t; ",
                8 * THREADS * results
            );
            results += 1;
        }
        _ = writeln!(ptx, "{{ {before}{body}; {after}}}");
    }
    (ptx + "ret; }", inputs, results)
}

/// For each form, its first result in every thread, then its second, and so on.
pub fn run(stream: &Stream, forms: &[String]) -> Result<Vec<Vec<u64>>> {
    let (ptx, mut inputs, results) = kernel(forms);
    inputs.push(0);
    let inputs = stream.upload(&inputs)?;
    let mut outputs = stream.upload(&vec![0_u64; results * THREADS])?;
    let mut scratch = stream.upload(&[0_u64; 2 * THREADS])?;
    let shape = LaunchConfig::new((THREADS / BLOCK) as u32, BLOCK as u32);
    // SAFETY: the module is PTX, and each thread touches its own element of each column.
    unsafe {
        let function = stream.context().load_module(ptx.as_str())?.function("forms")?;
        stream.launch(&function, shape, (&inputs, &mut outputs, &mut scratch))?;
    }
    let mut outputs = stream.download(&outputs)?.into_iter();
    let take = |form: &String| outputs.by_ref().take(kinds(form, '<').count() * THREADS).collect();
    Ok(forms.iter().map(take).collect())
}
