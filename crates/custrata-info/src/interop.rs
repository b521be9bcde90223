//! `Serialize` for the types whose keys are not their fields.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::{ComputeCapability, DeviceInfo, Limiter, Uuid};

macro_rules! serialize_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serialize_as_text!(ComputeCapability, Limiter, Uuid);

impl Serialize for DeviceInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("DeviceInfo", 13)?;
        out.serialize_field("ordinal", &self.ordinal)?;
        out.serialize_field("name", &self.name)?;
        out.serialize_field("uuid", &self.uuid)?;
        out.serialize_field("pci_bus_id", &self.pci_bus_id)?;
        out.serialize_field("total_memory_bytes", &self.total_memory_bytes)?;
        out.serialize_field("compute_capability", &self.compute_capability)?;
        out.serialize_field("sm_name", &self.compute_capability.sm_name())?;
        out.serialize_field("sm_count", &self.sm_count)?;
        out.serialize_field("cores", &self.cores)?;
        out.serialize_field("warp_size", &self.warp_size)?;
        out.serialize_field("theoretical_bandwidth_gb_s", &self.theoretical_bandwidth.gb_s())?;
        out.serialize_field("theoretical_bandwidth_gib_s", &self.theoretical_bandwidth.gib_s())?;
        out.serialize_field("attributes", &self.attributes)?;
        out.end()
    }
}
