//! Jobs that read a device's replica without making another: measuring, and swapping out.

use std::sync::Arc;

use custrata_codec::{Element, Plan};
use custrata_driver::plumbing::{Access, Resource};
use custrata_driver::{ErrorKind, Result, Slice};
use custrata_pool::HostPool;

use super::{Data, Link};
use crate::ElementType;
use crate::core::{Id, Measure};

/// One of an object's replicas on a device.
pub(super) struct Sample {
    pub(super) id: Id,
    pub(super) block: Arc<Resource>,
    pub(super) bytes: usize,
    pub(super) element_type: Option<ElementType>,
}

fn element(element_type: Option<ElementType>) -> Element {
    match element_type.map(ElementType::real) {
        Some(ElementType::Bool | ElementType::U8) => Element::U8,
        Some(ElementType::U16) => Element::U16,
        Some(ElementType::U32) => Element::U32,
        Some(ElementType::U64) => Element::U64,
        Some(ElementType::I8) => Element::I8,
        Some(ElementType::I16) => Element::I16,
        Some(ElementType::I32) => Element::I32,
        Some(ElementType::I64) => Element::I64,
        Some(ElementType::F16) => Element::F16,
        Some(ElementType::Bf16) => Element::Bf16,
        Some(ElementType::F32) => Element::F32,
        Some(ElementType::F64) => Element::F64,
        _ => Element::Unknown,
    }
}

impl Link {
    /// Downloads a packed replica into a buffer that no budget or pool limit counts.
    pub(super) fn swap_out(&self, packed: &Sample) -> Result<Data> {
        let mut buffer = HostPool::new().alloc::<u8>(packed.bytes)?;
        // SAFETY: the replica has these bytes, and nothing writes a packed replica.
        let from = unsafe { Slice::from_resource(&packed.block, 0, packed.bytes) };
        self.down.copy_to_host(&from, &mut buffer[..])?;
        Ok(buffer.into())
    }

    pub(super) fn measure(&self, samples: &[Sample]) -> Vec<(Measure, Option<Plan>)> {
        let found = |plan: Option<Plan>| {
            (plan.map_or(Measure::Incompressible, |it| Measure::PacksInto(it.packed_len())), plan)
        };
        match self.plan(samples) {
            Ok(plans) => plans.into_iter().map(found).collect(),
            Err(error) => {
                tracing::debug!(%error, "objects stay raw");
                let is_late = error.kind() == ErrorKind::TimedOut;
                let measure = if is_late { Measure::Postponed } else { Measure::Failed };
                vec![(measure, None); samples.len()]
            }
        }
    }

    fn plan(&self, samples: &[Sample]) -> Result<Vec<Option<Plan>>> {
        let packer = self.packer()?;
        // The waits that follow have no limit, so they must have nothing but our own work ahead.
        let streams = [&packer.encoding, &self.down].map(|it| it.timeline().last_point());
        let writes = samples.iter().flat_map(|sample| sample.block.conflicts(Access::Read));
        packer.wait_briefly(writes.chain(streams).collect())?;
        let objects = Vec::from_iter(samples.iter().map(|sample| {
            // SAFETY: the replica has these bytes, and the table keeps writers out.
            let raw = unsafe { Slice::from_resource(&sample.block, 0, sample.bytes) };
            (raw, element(sample.element_type))
        }));
        packer.coder.plan_all(&packer.encoding, &objects)
    }
}
