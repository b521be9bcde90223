//! `custrata info`.

use std::collections::BTreeSet;
use std::iter::once;

use custrata::info::{self, DeviceInfo, Version};
use custrata::{Driver, Result, format_size};
use serde::Serialize;

use crate::options::{DriverOption, Format};
use crate::output::table;

/// Shows the driver, each visible device with all its attributes, and which devices are peers.
#[derive(clap::Args)]
pub struct Command {
    #[command(flatten)]
    driver: DriverOption,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let backend = self.driver.open()?;
        self.format.print(&Report::new(backend.name(), backend.driver())?, Report::text)
    }
}

#[derive(Serialize)]
struct Report {
    driver: &'static str,
    driver_origin: String,
    driver_version: String,
    bindings_version: String,
    devices: Vec<DeviceInfo>,
    peer_matrix: Vec<Vec<bool>>,
}

impl Report {
    fn new(name: &'static str, driver: &Driver) -> Result<Self> {
        Ok(Self {
            driver: name,
            driver_origin: driver.origin().to_owned(),
            driver_version: driver.version().to_string(),
            bindings_version: Version::BINDINGS.to_string(),
            devices: info::devices(driver)?,
            peer_matrix: info::peer_matrix(driver)?,
        })
    }

    fn text(&self) -> String {
        let versions = table([
            ["driver", &format!("CUDA {} ({})", self.driver_version, self.driver_origin)],
            ["bindings", &format!("CUDA {}", self.bindings_version)],
        ]);
        if self.devices.is_empty() {
            return versions + "\nno device is visible; check CUDA_VISIBLE_DEVICES";
        }
        let mut sections = vec![versions];
        sections.extend(self.devices.iter().map(describe));
        sections.extend([self.peers(), self.attributes()]);
        sections.join("\n")
    }

    fn peers(&self) -> String {
        let rows = self.peer_matrix.iter().enumerate().map(|(from, row)| {
            let cells = row.iter().enumerate().map(|(to, &can)| match can {
                true => "yes",
                false if to == from => "-",
                false => "no",
            });
            once(format!("from device {from}")).chain(cells.map(String::from)).collect()
        });
        table(once(self.row("peer access", |device| format!("to {}", device.ordinal))).chain(rows))
    }

    /// A table with a column for each device, so that differences stand out.
    fn attributes(&self) -> String {
        let names: BTreeSet<_> = self.devices.iter().flat_map(|it| it.attributes.keys()).collect();
        let rows = names.into_iter().map(|name| {
            self.row(name, |device| device.attributes.get(name).map_or("-".into(), i32::to_string))
        });
        let heading = self.row("attribute", |device| format!("device {}", device.ordinal));
        table(once(heading).chain(rows))
    }

    fn row(&self, label: &str, cell: impl Fn(&DeviceInfo) -> String) -> Vec<String> {
        once(label.to_owned()).chain(self.devices.iter().map(cell)).collect()
    }
}

fn describe(device: &DeviceInfo) -> String {
    let (capability, bandwidth) = (device.compute_capability, device.theoretical_bandwidth);
    let (gb_s, gib_s) = (bandwidth.gb_s(), bandwidth.gib_s());
    table([
        [&format!("device {}", device.ordinal), device.name.as_str()],
        ["UUID", &device.uuid.to_string()],
        ["PCI id", &device.pci_bus_id],
        ["compute capability", &format!("{capability} ({})", capability.sm_name())],
        ["SMs", &device.sm_count.to_string()],
        ["cores", &device.cores.map_or("unknown".into(), |cores| cores.to_string())],
        ["warp size", &device.warp_size.to_string()],
        ["memory", &format_size(device.total_memory_bytes)],
        ["theoretical bandwidth", &format!("{gb_s:.1} GB/s ({gib_s:.1} GiB/s)")],
    ])
}

#[cfg(test)]
mod tests {
    use custrata::sim::{Builder, Simulator};

    use super::*;

    fn text(machine: Builder) -> String {
        Report::new("sim", &machine.build().driver()).unwrap().text()
    }

    #[test]
    fn each_device_has_a_row_of_peers_and_a_column_of_attributes() {
        let text = text(Simulator::builder().devices(2).without_peer_access(1, 0));
        let has =
            |words: &str| text.lines().any(|line| line.split_whitespace().eq(words.split(' ')));
        assert!(has("from device 0 - yes") && has("from device 1 no -"), "{text}");
        assert!(has("WARP_SIZE 32 32"), "{text}");
    }

    #[test]
    fn an_empty_list_is_explained() {
        assert!(text(Simulator::builder().visible_devices("")).contains("CUDA_VISIBLE_DEVICES"));
    }
}
