//! `custrata bandwidth`.

mod routes;

use std::iter::once;

use custrata::info::Bandwidth;
use custrata::sys::setting;
use custrata::{Context, Device, Error, ErrorKind, GIB, KIB, MIB, Result, format_size, parse_size};
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};
use serde::Serialize;

use self::routes::Route;
use crate::options::{DriverOption, Format};
use crate::output::table;

const DEFAULT_SIZES: [usize; 5] = [4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB];
const MAX_SIZE: usize = 4 * GIB;
/// Larger copies on the simulator would take seconds and show nothing more.
const MAX_SIMULATED_DEFAULT: usize = MIB;

/// Times copies in every direction, between every kind of memory.
#[derive(clap::Args)]
pub struct Command {
    /// The device, like 1 or cuda:1
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = setting::device)]
    device: usize,
    /// The sizes to copy, such as 64KiB,1GiB; each at most 4GiB [default: 4KiB to 256MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    #[command(flatten)]
    driver: DriverOption,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(self) -> Result<()> {
        if let Some(size) = self.sizes.iter().find(|size| !(1..=MAX_SIZE).contains(size)) {
            let message = format!("cannot time {size} bytes; give sizes from 1 byte to 4GiB");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let backend = self.driver.open()?;
        let simulated = backend.simulator().is_some();
        let device = Device::new(backend.driver(), self.device)?;
        let (info, context) = (device.info()?, device.primary_context()?);

        let mut sizes = self.sizes;
        if sizes.is_empty() {
            let room = context.memory_info()?.free_bytes / 4;
            let largest = if simulated { MAX_SIMULATED_DEFAULT } else { room };
            sizes.extend(DEFAULT_SIZES.iter().filter(|&&size| size <= largest.max(4 * KIB)));
        }
        sizes.sort_unstable();
        sizes.dedup();

        let report = Report {
            driver: backend.name(),
            simulated,
            device: info.ordinal,
            name: info.name,
            theoretical_bandwidth_gb_s: info.theoretical_bandwidth.gb_s(),
            routes: measure(&context, &sizes)?,
            sizes,
        };
        self.format.print(&report, Report::text)
    }
}

fn measure(context: &Context, sizes: &[usize]) -> Result<Vec<Row>> {
    let routes = routes::all(context.device())?;
    let progress = ProgressBar::new(routes.len() as u64).with_finish(ProgressFinish::AndClear);
    let rows = routes.iter().progress_with(progress).map(|route| {
        let measured = route.measure(context, sizes);
        // Frees stall the device, so they must not run during the next route.
        context.device().wait_for_cleanup();
        Row::new(route, sizes, measured)
    });
    rows.collect()
}

#[derive(Serialize)]
struct Report {
    driver: &'static str,
    simulated: bool,
    device: usize,
    name: String,
    theoretical_bandwidth_gb_s: f64,
    sizes: Vec<usize>,
    routes: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    from: String,
    to: String,
    method: &'static str,
    counts_read_and_write: bool,
    results: Vec<Measurement>,
    unsupported: Option<String>,
}

#[derive(Serialize)]
struct Measurement {
    bytes: usize,
    gb_s: f64,
    gib_s: f64,
}

impl Row {
    fn new(route: &Route, sizes: &[usize], measured: Result<Vec<Bandwidth>>) -> Result<Self> {
        let (rates, unsupported) = match measured {
            Err(why) if why.kind() == ErrorKind::Unsupported => (Vec::new(), Some(why.to_string())),
            measured => (measured?, None),
        };
        let figure = |(rate, &bytes): (Bandwidth, _)| Measurement {
            bytes,
            gb_s: rate.gb_s(),
            gib_s: rate.gib_s(),
        };
        let (from, to, method) = route.labels();
        Ok(Self {
            from,
            to,
            method,
            counts_read_and_write: route.is_within_device(),
            results: rates.into_iter().zip(sizes).map(figure).collect(),
            unsupported,
        })
    }
}

impl Report {
    fn text(&self) -> String {
        let peak = self.theoretical_bandwidth_gb_s;
        let heading = ["from", "to", "method"].map(String::from).into_iter();
        let heading = heading.chain(self.sizes.iter().copied().map(format_size)).collect();
        let rows = self.routes.iter().map(|row| {
            let mut cells = vec![row.from.clone(), row.to.clone(), row.method.to_owned()];
            cells.extend(row.results.iter().map(|figure| format!("{:.2}", figure.gb_s)));
            match row.results.last() {
                None => cells.push("unsupported".to_owned()),
                Some(largest) if row.counts_read_and_write && !self.simulated => {
                    cells.push(format!("{:.0}% of theoretical", largest.gb_s / peak * 100.0));
                }
                Some(_) => {}
            }
            cells
        });
        let warning = match self.simulated {
            true => {
                "SIMULATED: these figures time the simulator on the CPU; they are not a GPU's.\n"
            }
            false => "",
        };
        format!(
            "{warning}device {}: {}, whose memory has a theoretical {peak:.1} GB/s\n\n{}\n\
             Figures are GB/s. Within the device they count the bytes read plus those written.",
            self.device,
            self.name,
            table(once(heading).chain(rows))
        )
    }
}

#[cfg(test)]
mod tests {
    use custrata::sim::{Builder, Simulator};
    use custrata::sys::CUdevice_attribute;

    use super::*;

    fn rows(machine: Builder) -> Vec<Row> {
        let sim = machine.build();
        let context = Device::new(&sim.driver(), 0).unwrap().primary_context().unwrap();
        let rows = measure(&context, &[100]).unwrap();
        drop(context);
        assert!(sim.finish().is_empty());
        rows
    }

    #[test]
    fn peers_are_timed_both_ways_with_access_or_without() {
        let rows = rows(Simulator::builder().devices(3).without_peer_access(0, 2));
        for peer in ["peer_1", "peer_2"] {
            let timed = rows.iter().filter(|row| row.results.len() == 1);
            assert_eq!(timed.filter(|row| row.from == peer || row.to == peer).count(), 2);
        }
    }

    #[test]
    fn what_a_device_lacks_is_marked_and_the_rest_is_timed() {
        let paging = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        for row in rows(Simulator::builder().attribute(paging.0, 0)) {
            let lacking = row.method == "migrate";
            assert_eq!((row.unsupported.is_some(), row.results.is_empty()), (lacking, lacking));
        }
    }
}
